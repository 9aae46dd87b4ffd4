// The inner loop. A product is exact in float32; scaled by 2^(fraction_bits - top) and converted to an int32,
// it is cut toward zero just as the card cuts it. tile.h sees to it that all this stays within range.
#pragma once

#include "panel.h"

namespace gw {
namespace {

// Vectors of outputs in flight: their scales, totals and terms fit in 16 registers.
constexpr int group = 4;

#define GW_EACH(n) \
  GW_UNROLL        \
  for (int n = 0; n < group; n++)

// The least top exponent whose unit is a normal float32, and whose scale is finite.
constexpr int least_top(const Design& design) { return design.fraction_bits - 126; }

// What the kernel saw in each lane, as the bits of floats.
struct Extremes {
  Ints least_top;
  Ints greatest_total;  // in units
};

// Takes any top from `least_top` up. A group is four rows of one panel of B.
struct Narrow {
  static constexpr int panels = 1;
  static constexpr bool general = true, cuts_sums = true;
  static GW_INLINE Words scale(Words unit) { return (254u << 23) - unit; }
  static GW_INLINE Floats scaled(Floats x, Words scale) { return x * Floats(scale); }
};

// Faster, for tops up to `fraction_bits`. A group is one row of four panels, which needs fewer loads, and
// scaling is an integer add to the exponent, which any port can do. It must not be negative, or a zero would
// wrap around.
struct Wide {
  static constexpr int panels = group;
  static constexpr bool general = false, cuts_sums = false;
  static GW_INLINE Words scale(Words unit) { return (127u << 23) - unit; }
  static GW_INLINE Floats scaled(Floats x, Words scale) { return Floats(Words(x) + scale); }
};

// For designs that keep fewer than 24 bits of a sum.
struct WideCut : Wide {
  static constexpr bool cuts_sums = true;
};

GW_INLINE Words cut(Floats x) { return Words(__builtin_convertvector(x, Ints)); }

template <class Lane, class V>
GW_INLINE Lane lane(const V& vector, int i) {
  return reinterpret_cast<const Lane*>(&vector)[i];
}

// The greatest product exponent, as the bits of a float, in each of four blocks for one group.
template <int length, class Shape>
GW_INLINE void find_tops(const Panel& a, const Panel* b, int row, int span, Bytes floor,
                         Ints (*tops)[group]) {
  Bytes most[group];
  GW_EACH(n) most[n] = floor;
  GW_UNROLL
  for (int i = 0; i < length; i++) {
    GW_EACH(n) {
      const Words of_a = Words{} + lane<u32>(a.exponents[span / 4 + i], row + n / Shape::panels);
      most[n] =
          larger(most[n], subtract_or_zero(Bytes(of_a), Bytes(b[n % Shape::panels].exponents[span / 4 + i])));
      pin(most[n]);
    }
  }
  GW_EACH(n) {
    const Words four = Words(most[n]);
    tops[0][n] = Ints(four << 23) & exponent_mask;
    tops[1][n] = Ints(four << 15) & exponent_mask;
    tops[2][n] = Ints(four << 7) & exponent_mask;
    tops[3][n] = Ints(four >> 1) & exponent_mask;
  }
}

// Takes sums[row * Shape::panels + panel] along `depth` products. The caller has set rounding toward zero,
// which is how a total is cut to 24 bits. It calls through a pointer, so no step can move past that setting.
template <int length, class Shape>
Extremes advance(const Design& design, const Panel& a, const Panel* b, int rows, int depth, Floats* sums) {
  constexpr int group_rows = group / Shape::panels;
  const Bytes floor = Bytes{} + std::uint8_t(127 + larger(design.floor, least_top(design)));
  const Words fraction = Words(all(design.fraction_bits << 23));
  const Words kept = Words{} + (~0u << (24 - design.keep_bits));
  Ints least = all(exponent_mask), greatest = {};
  Ints tops[lanes / group_rows][4][group];
  for (int k = 0; k < depth; k += length) {
    const int block = k / length % 4;
    if (block == 0) {
      for (int row = 0; row < rows; row += group_rows)
        find_tops<length, Shape>(a, b, row, k, floor, tops[row / group_rows]);
    }
    // Rows inside blocks: one group's start then never waits for the end of the group before it.
    for (int row = 0; row < rows; row += group_rows) {
      Floats* const c = sums + row * Shape::panels;
      Words scale[group], total[group];
      GW_EACH(n) {
        const Ints top = larger(tops[row / group_rows][block][n], Ints(c[n]) & exponent_mask);
        if (Shape::general) least = smaller(least, top);
        scale[n] = Shape::scale(Words(top) - fraction);
        total[n] = cut(Shape::scaled(c[n], scale[n]));
      }
      GW_UNROLL
      for (int i = 0; i < length; i++) {
        Floats term[group];
        GW_EACH(n) {
          term[n] =
              lane<float>(a.values[k + i], row + n / Shape::panels) * b[n % Shape::panels].values[k + i];
          pin(term[n]);
        }
        GW_EACH(n) term[n] = Shape::scaled(term[n], scale[n]), pin(term[n]);
        GW_EACH(n) term[n] = Floats(cut(term[n])), pin(term[n]);
        GW_EACH(n) total[n] += Words(term[n]), pin(total[n]);
      }
      GW_EACH(n) {
        Words units = Words(__builtin_convertvector(Ints(total[n]), Floats));
        greatest = larger(greatest, Ints(units) & magnitude_mask);
        if (Shape::cuts_sums) units &= kept;
        c[n] = Floats(units) * Floats(Shape::scale(scale[n]));  // `scale` is its own inverse
      }
    }
  }
  return {least, greatest};
}

using Kernel = decltype(&advance<4, Narrow>);

template <class Shape>
Kernel kernel_for(int length) {
  if (length == 4) return advance<4, Shape>;
  if (length == 8) return advance<8, Shape>;
  return length == 16 ? advance<16, Shape> : advance<32, Shape>;
}

}  // namespace
}  // namespace gw
