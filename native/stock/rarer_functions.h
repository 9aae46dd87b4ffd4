// The rest of CUDA 13's float functions, step for step, as in functions.h.
#pragma once

#include "stock/functions.h"

namespace gw {
namespace {
namespace cuda {

// To the nearest whole number, ties to even.
GW_INLINE Floats rint(Floats x) { return abs(x) < 0x1p23f ? copysign(abs(x) + 0x1p23f - 0x1p23f, x) : x; }

GW_INLINE Floats floor(Floats x) {
  const Floats near = rint(x);
  return near > x ? near - 1 : near;
}

GW_INLINE Floats trunc(Floats x) { return copysign(floor(abs(x)), x); }

// Of a whole number below 2^22 in size.
GW_INLINE Ints to_ints(Floats x) { return Ints(x + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

// An angle is `rest` and so many quarter turns.
struct Angle {
  Floats rest;
  Ints quarters;
};

// Multiplies by 192 bits of 2 / pi, and keeps the 64 bits from the last whole turn down.
inline float rest_of_large(u32 bits, int& quarters) {
  constexpr u32 two_over_pi[] = {0x3C439041, 0xDB629599, 0xF534DDC0, 0xFC2757D1, 0x4E441529, 0xA2F9836E};
  std::uint64_t product[7], carry = 0;
  for (int i = 0; i < 6; i++, carry >>= 32) product[i] = u32(carry += std::uint64_t(bits << 8 | 1u << 31) * two_over_pi[i]);
  product[6] = carry;
  const int power = (bits >> 23 & 255) - 128, top = 6 - power / 32, shift = power % 32;
  const std::uint64_t turn = (product[top] << 32 | product[top - 1]) << shift | product[top - 2] >> (32 - shift);
  const bool past_half = turn >> 61 & 1, negative = bits >> 31;
  quarters = (int(turn >> 62) + past_half) * (negative ? -1 : 1);
  const float rest = float(double(std::int64_t(past_half ? ~(turn << 2) : turn << 2)) * 0x1.921fb54442d19p-64);
  return past_half != negative ? -rest : rest;
}

GW_INLINE Angle angle_of(Floats x) {
  const Floats whole = rint(x * 0.63661975f) + 0;
  Angle angle{mad(whole, -5.390303e-15f, mad(whole, -7.5497894e-08f, mad(whole, -1.5707963f, x))), to_ints(whole)};
  const Ints large = (abs(x) >= 105615) & (abs(x) < infinity);
  if (any(large)) {
    for (int i = 0, quarters; i < lanes; i++) {
      if (!large[i]) continue;
      angle.rest[i] = rest_of_large(Words(x)[i], quarters);
      angle.quarters[i] = quarters;
    }
  }
  return angle;
}

GW_INLINE Floats sine_of(Floats rest, Ints quarters) {
  const Floats square = rest * rest, first = quarters & 1 ? splat(1) : rest;
  const Floats series = quarters & 1 ? horner(square, 2.427958e-05f, -0.001388786f, 0.041666728f, -0.49999997f)
                                     : horner(square, -0.00019574659f, 0.008332703f, -0.16666663f);
  const Floats y = mad(series, mad(square, first, 0), first);
  return quarters & 2 ? 0 - y : y;
}

GW_INLINE Floats sin(Floats x) {
  const Angle angle = angle_of(x);
  return sine_of(angle.rest, angle.quarters);
}

GW_INLINE Floats cos(Floats x) {
  const Angle angle = angle_of(x);
  return sine_of(angle.rest, angle.quarters + 1);
}

GW_INLINE Floats tan(Floats x) {
  const auto [rest, quarters] = angle_of(x);
  const Floats square = rest * rest;
  const Floats series = horner(square, 0.009338379f, 0.0032653809f, 0.024291992f, 0.053466797f, 0.13337791f, 0.3333323f);
  const Floats y = abs(rest) == 0.00049096695f ? rest : mad(series, square * rest, rest);
  return quarters & 1 ? unit::rcp(-y) : y;
}

GW_INLINE Floats expm1(Floats x) {
  const Floats whole = abs(x) < 0.41f ? Floats{} : rint(x * log2_e), power = whole == 128 ? splat(127) : whole;
  const Floats rest = mad(-whole, 1.4286068e-06f, mad(-whole, 0.69314575f, x)), scale = exp2(power);
  const Floats series = horner(rest, 0.0013879507f, 0.008382413f, 0.04166783f, 0.16666397f, 0.49999994f);
  const Floats y = mad(mad(rest * series, rest, rest), scale, scale - 1);
  return x == 0 ? x : power < -25 ? splat(-1) : power > 128 ? splat(infinity) : whole == 128 ? y + y : y;
}

GW_INLINE Floats log1p(Floats x) {
  // The sum is rounded towards zero.
  const Floats sum = x + 1, lost = x >= 1 ? 1 - (sum - x) : x - (sum - 1);
  const Ints power = (Ints(sum) + (lost < 0) - 0x3F400000) & ~fraction_mask;
  const Floats m = mad(0.25f, Floats(0x40800000 - power), -1) + Floats(Ints(x) - power);
  const Floats series = horner(m, -0.045348614f, 0.105468884f, -0.13229704f, 0.14491446f, -0.16641565f, 0.19988868f,
                               -0.25000197f, 0.3333351f, -0.5f);
  const Floats y = mad(to_floats(power) * 0x1p-23f, ln_2, mad(m * series, m, m));
  return x == 0 ? x : (x >= -1) & (x < infinity) ? y : mad(x, infinity, infinity);
}

// A positive number is 2^whole * near_one.
struct Split {
  Floats whole, near_one;
};

GW_INLINE Split split(Floats x) {
  const Floats normal = x < least_normal ? x * 0x1p23f : x;
  const Ints power = (Ints(normal) - 0x3F3504F3) & ~fraction_mask;
  return {mad(to_floats(power), 0x1p-23f, x < least_normal ? splat(-23) : Floats{}), Floats(Ints(normal) - power)};
}

GW_INLINE Floats log2(Floats x) {
  const auto [whole, near_one] = split(x);
  const Floats m = near_one - 1;
  const Floats series = horner(m, 0.09702014f, -0.16845393f, 0.1716887f, -0.17900948f, 0.20512372f, -0.24046533f,
                               0.28857115f, -0.36067417f, 0.4808982f, -0.7213475f);
  const Floats y = whole + mad(m, log2_e, m * (m * series));
  return x == 0 ? splat(-infinity) : Words(x) >= exponent_mask ? mad(x, infinity, infinity) : y;
}

GW_INLINE Floats pow(Floats x, Floats y) {
  const Floats size = abs(x);
  const auto [whole, near_one] = split(size);
  // log2(size) is `high + low`, from a series in `ratio + ratio_low`.
  const Floats m = near_one - 1, inverse = unit::rcp(near_one + 1), ratio = (m + m) * inverse, square = ratio * ratio;
  const Floats ratio_low = inverse * mad(-ratio, m, (m - ratio) * 2);
  const Floats series = horner(square, 0.00065688626f, 0.0032181654f, 0.018033719f, 0.12022459f) * square;
  const Floats head = mad(ratio, log2_e, whole);
  const Floats lost = mad(ratio, 1.9251367e-08f, mad(ratio_low, log2_e, mad(ratio, log2_e, whole - head)));
  const Floats tail = mad(series, ratio, mad(series * 3, ratio_low, lost));
  const Floats high = head + tail, low = tail - (high - head);

  const Floats product = high * y, power = rint(product);
  const Floats rest = mad(low, y, mad(high, y, -product)) + (product - power);
  const Floats grown = horner(rest, 0.00015239252f, 0.0013391353f, 0.009618839f, 0.05550359f, 0.24022645f, ln_2, 1);
  const Ints first = power > 0 ? all(127) : all(-123);
  const Floats scaled = grown * Floats((first + 127) << 23) * Floats((to_ints(power) - first + 127) << 23);
  const Floats plain = abs(product) > 152 ? (product < 0 ? Floats{} : splat(infinity)) : scaled;

  const Ints odd = abs(y - 2 * trunc(y * 0.5f)) == 1;
  const Floats edge = y < 0 ? Floats(Ints(size) ^ exponent_mask) : size;
  Floats result = (size == 0) | (size == infinity) ? edge : plain;
  result = odd ? copysign(result, x) : result;
  result = (x < 0) & (size < infinity) & (floor(y) != y) ? splat(not_a_number) : result;
  result = (x != x) | (y != y) ? splat(not_a_number) : result;
  return (x == 1) | (y == 0) | ((x == -1) & (abs(y) == infinity)) ? splat(1) : result;
}

// x + pi / 2, with pi / 2 as a product that is not rounded.
GW_INLINE Floats plus_quarter(Floats x) { return mad(0.93318945f, 1.6832556f, x); }

// Near one, the sine of half the angle whose cosine is `size`.
GW_INLINE Floats halved(Floats size) {
  const Floats square = mad(0.5f, -size, 0.5f), inverse = unit::rsqrt(square), root = square * inverse;
  return size == 1 ? Floats{} : size > 0.56f ? mad(root, mad(-root, inverse * 0.5f, 0.5f), root) : size;
}

GW_INLINE Floats asin(Floats x) {
  const Floats s = halved(abs(x)), square = s * s;
  const Floats y = mad(square * horner(square, 0.05025002f, 0.01877336f, 0.046769053f, 0.074823014f, 0.16667181f), s, s);
  return copysign(abs(x) > 0.56f ? plus_quarter(y * -2) : y, x);
}

GW_INLINE Floats acos(Floats x) {
  const Floats s = copysign(halved(abs(x)), x), square = s * s;
  const Floats series = horner(square, 0.035382207f, 0.01698052f, 0.030762933f, 0.044709418f, 0.07498904f, 0.16666707f);
  const Floats y = mad(square * series, s, s);
  return x > 0.56f ? y * 2 : x < -0.56f ? plus_quarter(y) * 2 : plus_quarter(-y);
}

GW_INLINE Floats atan(Floats x) {
  const Floats t = abs(x) > 1 ? unit::rcp(abs(x)) : abs(x), square = t * t;
  const Floats series = horner(square, 0.002450029f, -0.0143969795f, 0.03984975f, -0.07252975f, 0.1051848f, -0.14171803f,
                               0.19988775f, -0.3333294f);
  const Floats y = mad(square * series, t, t);
  return copysign(abs(x) > 1 ? plus_quarter(-y) : y, x);
}

GW_INLINE Floats atan2(Floats up, Floats along) {
  const Ints steep = abs(up) > abs(along), back = Ints(along) < 0;
  const Floats most = steep ? abs(up) : abs(along), t = (steep ? abs(along) : abs(up)) / most, square = t * t;
  const Floats series = horner(square, 0.0027380611f, -0.015681878f, 0.04220075f, -0.07479298f, 0.106404155f,
                               -0.14207722f, 0.19993925f, -0.33333197f);
  Floats y = mad(square * series, t, t);
  y = steep ? plus_quarter(back ? y : -y) : back ? mad(1.8663789f, 1.6832556f, -y) : y;
  y = abs(up) == abs(along) ? (back ? splat(2.3561945f) : splat(0.7853982f)) : y;
  y = most == 0 ? (back ? splat(3.1415927f) : Floats{}) : y;
  return (up != up) | (along != along) ? splat(not_a_number) : copysign(y, up);
}

GW_INLINE Floats hypot(Floats a, Floats b) {
  const Floats least = Floats(smaller(Ints(abs(a)), Ints(abs(b)))), most = Floats(larger(Ints(abs(a)), Ints(abs(b))));
  const Ints power = Ints(most) & -0x2000000;
  const Floats x = least * Floats(0x7E800000 - power), y = most * Floats(0x7E800000 - power);
  return least == infinity ? least : least == 0 ? most : sqrt(mad(y, y, x * x)) * Floats(power | 0x800000);
}

// exp(x) * 2^shift, by another route than `exp` takes.
GW_INLINE Floats shifted_exp(Floats x, int shift) {
  Floats whole = trunc(x * log2_e);
  whole = abs(whole) > 126 ? copysign(splat(126), whole) : whole;
  const Floats rest = mad(whole, 1.9046542e-09f, mad(whole, -ln_2, x));
  return unit::ex2(rest * log2_e) * Floats((to_ints(whole) + 127 + shift) << 23);
}

GW_INLINE Floats sinh(Floats x) {
  const Floats quarter = shifted_exp(abs(x), -2), square = x * x;
  const Floats near = mad(square * horner(square, 2.816951e-06f, 0.0001983616f, 0.00833335f, 0.16666667f), x, x);
  return abs(x) >= 1 ? copysign(mad(2, quarter, unit::rcp(quarter) * -0.125f), x) : near;
}

GW_INLINE Floats cosh(Floats x) {
  const Floats quarter = shifted_exp(abs(x), -2);
  return mad(2, quarter, unit::rcp(quarter) * 0.125f);
}

GW_INLINE Floats asinh(Floats x) {
  const Floats size = abs(x), square = mad(x, x, 1);
  const Floats near = mad(size, size * unit::rcp(mad(square, unit::rsqrt(square), 1)), size);
  const Floats y = log1p(size > 0x1p23f ? size : near);
  return copysign(size > 0x1p23f ? y + ln_2 : y, x);
}

GW_INLINE Floats acosh(Floats x) {
  const Floats square = mad(x, x, -1), inverse = unit::rsqrt(square), root = square * inverse;
  const Floats better = square == 0 ? Floats{} : mad(mad(-root, root, square), inverse * 0.5f, root);
  const Ints far = Words(x - 1) > Words(splat(0x1p23f));
  const Floats y = log1p(x - 1 + (far ? splat(-1.0000001f) : better));
  return far ? y + ln_2 : y;
}

GW_INLINE Floats atanh(Floats x) {
  const Floats size = abs(x);
  return copysign(splat(0.5f), x) * log1p(size > 0x1p126f ? splat(-2) : size * (unit::rcp(1 - size) * 2));
}

GW_INLINE Floats erfc(Floats x) {
  const Floats size = abs(x), inverse = unit::rcp(size + 4), rough = (size - 4) * inverse;
  const Floats t = mad(inverse, mad(-rough, size, mad(-4, rough + 1, size)), rough);
  const Floats series = horner(t, 0.0008912171f, 0.007045788f, -0.015866896f, 0.036429625f, -0.06664343f, 0.09381453f,
                               -0.10099056f, 0.068094f, 0.015377387f, -0.13962108f, 1.2329952f);
  const Floats share = unit::rcp(mad(2, size, 1)), first = series * share;
  const Floats scaled = mad(mad(size, first * -2, series) - first, share, first);
  const Floats square = size * size, bell = shifted_exp(-square, 0);
  const Floats y = size > 10.055f ? Floats{} : scaled * mad(bell, mad(-size, size, square), bell);
  return x < 0 ? 2 - y : y;
}

GW_INLINE Floats erfinv(Floats x) {
  const Floats depth = -unit::lg2(mad(x, -x, 1)), inverse = unit::rsqrt(depth);
  const Floats near = horner(depth, -2.5172708e-10f, 9.427429e-09f, -1.2054753e-07f, 2.1697005e-07f, 8.0621485e-06f,
                             -3.1675492e-05f, -0.0007743631f, 0.005546588f, 0.16082023f, 0.8862269f);
  const Floats far = horner(inverse, -0.5899144f, -0.6630042f, 1.5970111f, -0.67521554f, -0.09522479f, 0.83535343f);
  return depth > 8.2f ? copysign(depth == infinity ? depth : inverse * depth * far, x) : x * near;
}

GW_INLINE Floats lgamma(Floats x) {
  const Floats size = abs(x), from_one = 1 - size, from_two = size - 2, from_three = size - 3, inverse = unit::rcp(size);
  const Floats low = horner(size, 0.0035875156f, -0.0054712854f, -0.044627126f, 0.1673177f, -0.04213598f, -0.6558673f,
                            0.5772154f);
  const Floats one = horner(from_one, 0.045882665f, 0.10373967f, 0.122803636f, 0.12752421f, 0.14321668f, 0.16934358f,
                            0.20740794f, 0.2705875f, 0.40068543f, 0.82246697f, 0.5772157f);
  const Floats two = horner(from_two, 4.9598493e-05f, -0.00022089484f, 0.00054131425f, -0.001204517f, 0.0028842518f,
                            -0.007382758f, 0.02058132f, -0.06735249f, 0.32246703f, 0.42278433f);
  const Floats above = horner(from_three, -748.8903f, -12349.742f, -41061.375f, -48310.664f, -143033.4f);
  const Floats below = horner(from_three, 1, -259.25098f, -10777.18f, -92685.05f, -206353.58f);
  const Floats logarithm = log(size), half = logarithm * 0.5f * (size - 0.5f);
  const Floats stirling = mad(horner(inverse * inverse, 0.00077783066f, -0.0027776554f, 0.083333276f), inverse, 0.9189385f);
  const Floats y = size < 0.7f        ? -log(mad(size * low, size, size))
                   : size < 1.5f      ? from_one * one
                   : size < 3         ? from_two * two
                   : size < 7.8f      ? mad(above, unit::rcp(below), from_three)
                   : size == infinity ? size
                                      : half - size + (half + stirling);
  if (!any(x < 0)) return y;
  const Floats halves = rint(size + size), within = size < 0x1p23f ? halves : Floats{};
  const Floats sine = sine_of(mad(-halves, 0.5f, size) * 3.1415927f, __builtin_convertvector(within, Ints));
  const Floats reflected = size < 1e-19f ? -logarithm : 1.1447299f - log(size * abs(sine)) - y;
  return x >= 0 ? y : floor(size) == size ? splat(infinity) : reflected;
}

}  // namespace cuda
}  // namespace
}  // namespace gw
