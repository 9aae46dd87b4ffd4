// Gives each tile of a piece to the fastest code that is exact for it: the wide kernel, the narrow one, or,
// for single outputs that may have left float32's or int32's range, the plain reference.
#pragma once

#include <cfenv>

#include "kernel.h"

namespace gw {
namespace {

// A panel adds at most 2^8 products, each below 2^2 times its exponent's power.
constexpr int growth_bits = 10;
static_assert(most_depth <= 1 << (growth_bits - 2));

// Factors below 2^51 and a sum that starts below 2^121 cannot overflow within one panel.
constexpr int greatest_factor_exponent = 50, greatest_sum_exponent = 120;

struct Plan {
  Kernel narrow, wide;  // null where the design rules it out
  int wrapped_bits;     // a total that overflowed int32 is left at least this far from zero
  int lowered_bits;     // the wide kernel gets A and the sums smaller by this power of two
};

Plan plan_for(const Arithmetic& how) {
  const Design& design = how.design;
  const double factor = 2 - 1.0 / (1 << how.format.mantissa_bits);
  const double most_units = (design.length * factor * factor + 2) * double(u64(1) << design.fraction_bits);
  const bool plain = !how.form.fp16_result && !how.form.paired;
  if (!plain || !has_kernel(design.length) || most_units >= 0x1p32 || design.floor > 0) return {};
  return {kernel_for<Narrow>(design.length),
          design.keep_bits == 24 ? kernel_for<Wide>(design.length) : kernel_for<WideCut>(design.length),
          int(block::bits_of(float(0x1p32 - most_units))),
          // fp8's few fraction bits would leave the wide kernel no range, and its numbers cannot underflow.
          how.format.mantissa_bits < 7 ? 32 : 0};
}

void lower(Panel& low, const Panel& a, int depth, int length, int bits) {
  const int padded_depth = (depth + 4 * length - 1) & -(4 * length);
  for (int k = 0; k < padded_depth; k++) low.values[k] = a.values[k] * Floats(all(power_bits(-bits)));
  for (int k = 0; k < padded_depth / 4; k++)
    low.exponents[k] = Words(subtract_or_zero(Bytes(a.exponents[k]), Bytes{} + std::uint8_t(bits)));
  low.least = a.least, low.greatest = a.greatest;
}

// The kernel raises a top that is below `least_top`. That does no harm over zeros alone, and a sum that is
// not zero is at least one unit of an earlier block. So only lanes whose products or start come near are at
// risk.
GW_INLINE Ints near_underflow(const Design& design, Ints least_product, Ints start_magnitude, int lowered_bits = 0) {
  const int safe = least_top(design) + design.fraction_bits + lowered_bits;
  return (least_product < safe) | ((start_magnitude > 0) & (start_magnitude < power_bits(safe)));
}

// Four whole panels of B at once. Returns false, having changed nothing, if any output is out of its range.
bool multiply_wide(const Piece& piece, const Plan& plan, const Panel& a, const Panel* b, int rows,
                   float* corner) {
  Design design = piece.arithmetic.design;
  design.floor -= plan.lowered_bits;
  const Floats down = Floats(all(power_bits(-plan.lowered_bits))), up = Floats(all(power_bits(plan.lowered_bits)));
  // With the start and the products' sum each below 2^fraction_bits, no top exceeds fraction_bits.
  const int limit = design.fraction_bits + plan.lowered_bits;
  Ints least = b[0].least, greatest = b[0].greatest, unfit = {};
  GW_EACH(n) least = smaller(least, b[n].least), greatest = larger(greatest, b[n].greatest);
  Floats sums[lanes * group];
  for (int row = 0; row < rows; row++) {
    unfit |= (a.greatest[row] + greatest + growth_bits > limit) |
             (larger(all(a.greatest[row]), greatest) > greatest_factor_exponent);
    GW_EACH(n) {
      const float* const at = corner + row * piece.sums_stride + n * lanes;
      sums[row * group + n] = load<Floats>(at) * down;
      const Ints start = load<Ints>(at) & magnitude_mask;
      unfit |= (start >= power_bits(limit)) | near_underflow(design, a.least[row] + least, start, plan.lowered_bits);
    }
  }
  if (any(unfit)) return false;
  for (int row = 0; row < rows; row++) {
    GW_EACH(n) __builtin_prefetch(corner + row * piece.sums_stride + (group + n) * lanes, 1, 2);
  }
  if (any(plan.wide(design, a, b, rows, piece.depth, sums).greatest_total >= plan.wrapped_bits)) return false;
  for (int row = 0; row < rows; row++) {
    GW_EACH(n) {
      const Floats sum = sums[row * group + n] * up;
      std::memcpy(corner + row * piece.sums_stride + n * lanes, &sum, sizeof sum);
    }
  }
  return true;
}

// The columns of one row that the narrow kernel may have got wrong.
GW_INLINE Ints doubtful(const Design& design, const Plan& plan, const Panel& a, const Panel& b, int row,
                        Floats c, const Extremes& seen) {
  const Ints start = Ints(c) & magnitude_mask;
  const Ints large = (larger(all(a.greatest[row]), b.greatest) > greatest_factor_exponent) |
                     (start >= power_bits(greatest_sum_exponent + 1));
  const Ints raised = seen.least_top <= power_bits(least_top(design));
  return large | (raised & near_underflow(design, a.least[row] + b.least, start)) |
         (seen.greatest_total >= plan.wrapped_bits);
}

GW_INLINE void copy_row(void* to, const void* from, int columns) {
  // A constant size makes it one instruction.
  columns == lanes ? std::memcpy(to, from, sizeof(Floats)) : std::memcpy(to, from, 4 * columns);
}

void multiply_narrow(const Piece& piece, const Plan& plan, const Panel& a, const Panel& b, int rows,
                     int columns, float* corner) {
  const Arithmetic& how = piece.arithmetic;
  Floats start[lanes], sums[lanes];
  for (int row = 0; row < lanes; row++) {
    start[row] = Floats{};
    if (row < rows) copy_row(&start[row], corner + row * piece.sums_stride, columns);
    sums[row] = start[row];
  }
  const Extremes seen = plan.narrow ? plan.narrow(how.design, a, &b, rows, piece.depth, sums) : Extremes{};
  for (int row = 0; row < rows; row++) {
    const Ints redo = plan.narrow ? doubtful(how.design, plan, a, b, row, start[row], seen) : all(-1);
    if (any(redo)) {
      std::fesetround(FE_TONEAREST);
      for (int column = 0; column < columns; column++) {
        if (!redo[column]) continue;
        const float* const x = reinterpret_cast<const float*>(a.values) + row;
        const float* const y = reinterpret_cast<const float*>(b.values) + column;
        sums[row][column] = follow(how, x, y, lanes, piece.depth, start[row][column]);
      }
      std::fesetround(FE_TOWARDZERO);
    }
    copy_row(corner + row * piece.sums_stride, &sums[row], columns);
  }
}

void multiply(const Piece& piece) {
  Panel& a = *static_cast<Panel*>(piece.scratch);
  Panel* const b = &a + 1;
  const Plan plan = plan_for(piece.arithmetic);
  const Index width = piece.b.count;
  for (Index left = 0; left < width; left += lanes) pack(b[left / lanes], piece, side_b, left);
  const bool lowers = plan.lowered_bits && width >= group * lanes;
  Panel low;
  for (Index top = 0; top < piece.a.count; top += lanes) {
    pack(a, piece, side_a, top);
    if (lowers) lower(low, a, piece.depth, piece.arithmetic.design.length, plan.lowered_bits);
    const int rows = smaller<Index>(piece.a.count - top, lanes);
    float* const sums = piece.sums + top * piece.sums_stride;
    std::fesetround(FE_TOWARDZERO);
    for (Index first = 0; first < width; first += group * lanes) {
      const Index end = first + group * lanes;
      if (plan.wide && end <= width &&
          multiply_wide(piece, plan, lowers ? low : a, b + first / lanes, rows, sums + first))
        continue;
      for (Index left = first; left < smaller(end, width); left += lanes) {
        multiply_narrow(piece, plan, a, b[left / lanes], rows, smaller<Index>(width - left, lanes),
                        sums + left);
      }
    }
    std::fesetround(FE_TONEAREST);
  }
}

}  // namespace
}  // namespace gw
