// The card's special-function unit: the `.approx.ftz` instructions. Subnormal arguments and results count as zero.
#pragma once

#include "stock/floats.h"

namespace gw {
namespace {
namespace cuda {

typedef double Doubles __attribute__((vector_size(8 * lanes)));
typedef std::int64_t Longs __attribute__((vector_size(8 * lanes)));

constexpr float infinity = __builtin_inff(), not_a_number = __builtin_nanf(""), least_normal = 0x1p-126f;
constexpr int sign_mask = ~magnitude_mask, fraction_mask = 0x7FFFFF;

GW_INLINE Floats abs(Floats x) { return Floats(Ints(x) & magnitude_mask); }
GW_INLINE Floats copysign(Floats size, Floats sign) { return Floats(Ints(abs(size)) | (Ints(sign) & sign_mask)); }
GW_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

namespace unit {

// A row gives start * 2^8 + bias + (slope * offset << slope_shift) + (curve * offset^2 << curve_shift), in units of
// 2^-40 and without its whole part. A word of `bends` holds the slope above 13 bits of the curve, both signed.
template <int rows>
struct Quadratics {
  alignas(64) u32 starts[rows], bends[rows];
  int bias, slope_shift, curve_shift;
};

#include "stock/special_tables.h"

template <int rows>
GW_INLINE Ints look_up(const u32* table, Ints row) {
#if GW_LANES == 16
  if constexpr (rows == 32)
    return Ints(_mm512_permutex2var_epi32(load<__m512i>(table), __m512i(row), load<__m512i>(table + 16)));
  else
    return row & rows / 2 ? look_up<rows / 2>(table + rows / 2, row) : look_up<rows / 2>(table, row);
#elif GW_LANES == 8
  return Ints(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(row), 4));
#else
  return Ints{int(table[row[0]]), int(table[row[1]]), int(table[row[2]]), int(table[row[3]])};
#endif
}

// A 17-bit number's square over 2^19. The unit never forms the partial products below that.
GW_INLINE Ints short_square(Ints x) {
  const Ints high = x >> 9;
  Ints sum = high * high >> 1;
#pragma GCC unroll 7
  for (int i = 2; i < 9; i++) sum = x & 1 << i ? sum + (high >> (9 - i)) : sum;
  return sum;
}

struct Fraction {
  Words high;  // The first 32 bits,
  Ints low;    // and the next 8.

  GW_INLINE Doubles wide() const {
    return __builtin_convertvector(Ints(high >> 8), Doubles) * 0x1p-24 +
           __builtin_convertvector(Ints(high & 255) << 8 | low, Doubles) * 0x1p-40;
  }
};

// `place` is a row above `offset_bits` bits.
template <int offset_bits = 17, int rows>
GW_INLINE Fraction evaluate(const Quadratics<rows>& table, Ints place) {
  const Ints row = place >> offset_bits, offset = place & ((1 << offset_bits) - 1);
  const Ints bend = look_up<rows>(table.bends, row), square = short_square(offset << (17 - offset_bits));
  const Ints slope = bend >> 13 << table.slope_shift, curve = bend << 19 >> (19 - table.curve_shift);
  const Ints low = slope * (offset & 255) + curve * square + table.bias;
  return {Words(look_up<rows>(table.starts, row) + slope * (offset >> 8) + (low >> 8)), low & 255};
}

GW_INLINE Floats towards_zero(Doubles x) { return __builtin_convertvector(Doubles(Longs(x) >> 29 << 29), Floats); }

GW_INLINE Floats ex2(Floats x) {
  const Floats size = abs(x);
  Ints fixed = __builtin_convertvector((size < 128 ? size : splat(128)) * 0x1p23f, Ints);
  // A negative argument's fraction is complemented, not negated.
  fixed = x < 0 ? (fixed & fraction_mask ? ~fixed : -fixed) : fixed;
  const Ints fraction = Ints(evaluate(ex2_table, fixed & fraction_mask).high >> 9);
  const Floats y = Floats((fixed & ~fraction_mask) + power_bits(0) + fraction);
  return x < -126 ? Floats{} : x == x ? y : x;
}

GW_INLINE Floats lg2(Floats x) {
  const Doubles sum = evaluate(lg2_table, Ints(x) & fraction_mask).wide() +
                      __builtin_convertvector((Ints(x) >> 23) - 127, Doubles);
  // The size is cut to a multiple of 2^-36, then to 24 bits.
  const Doubles size = Doubles(Longs(sum) & INT64_MAX);
  const Floats cut = towards_zero(Doubles(Longs(size + 0x1p12) & ~15) - 0x1p12);
  const Floats y = x < 1 ? -cut : x == 1 ? Floats{} : x < infinity ? cut : x;
  return abs(x) < least_normal ? splat(-infinity) : x < 0 ? splat(not_a_number) : y;
}

GW_INLINE Floats rcp(Floats x) {
  const Floats size = abs(x);
  const Ints fraction = Ints(x) & fraction_mask;
  const Ints below_one = fraction ? Ints(evaluate<16>(rcp_table, fraction).high >> 8) : all(1 << 24);
  const Floats y = Floats(below_one + power_bits(125) - (Ints(x) & exponent_mask));
  return copysign(size < least_normal ? splat(infinity) : size > 0x1p126f ? Floats{} : x == x ? y : x, x);
}

GW_INLINE Floats rsqrt(Floats x) {
  const Ints above_one = Ints(x) - power_bits(0), place = above_one & 0xFFFFFF;
  const Ints below_one = place ? Ints(evaluate(rsqrt_table, place).high >> 8) : all(1 << 24);
  const Floats y = x == infinity ? Floats{} : Floats(below_one + power_bits(-2) - (above_one >> 24 << 23));
  return abs(x) < least_normal ? copysign(splat(infinity), x) : x > 0 ? y : splat(not_a_number);
}

// Of an angle in turns, so many quarters on. Odd quarters read the table backwards.
GW_INLINE Floats sin(Floats turns, int quarters) {
  const Floats size = turns < 0x1p23f ? turns : Floats{}, part = size - to_floats(__builtin_convertvector(size, Ints));
  const Ints fixed = __builtin_convertvector(part * 0x1p25f, Ints) + (quarters << 23);
  const Ints place = (fixed & 1 << 23 ? ~fixed : fixed) & fraction_mask;
  const Floats below_one = towards_zero(evaluate(sin_table, place).wide());
  const Floats y = (place > 1 << 22) & (below_one < 0.5f) ? splat(1) : below_one;
  return turns < infinity ? (fixed & 1 << 24 ? -y : y) : splat(not_a_number);
}

}  // namespace unit
}  // namespace cuda
}  // namespace
}  // namespace gw
