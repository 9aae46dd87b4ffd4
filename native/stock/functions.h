// CUDA 13's common float functions, step for step. `fast_exp` is CUDA's `__expf`, and so on.
// A result that is not a number may be any NaN: `write` makes it the card's.
#pragma once

#include "stock/special_unit.h"

namespace gw {
namespace {
namespace cuda {

constexpr float log2_e = 1.4426950216293334961f, ln_2 = 0.69314718246459960938f;

GW_INLINE Floats spread(Floats x) { return x; }
GW_INLINE Floats spread(float x) { return splat(x); }

// `fma` of any mixture of vectors and numbers.
template <class A, class B, class C>
GW_INLINE Floats mad(A a, B b, C c) {
  return fma(spread(a), spread(b), spread(c));
}

// A polynomial in x, from its highest coefficient down.
template <class First, class... Rest>
GW_INLINE Floats horner(Floats x, First first, Rest... rest) {
  Floats sum = spread(first);
  ((sum = mad(sum, x, rest)), ...);
  return sum;
}

// CUDA's fmaxf and fminf: a NaN loses, and -0 is below +0.
GW_INLINE Floats fmax(Floats a, Floats b) { return a == b ? Floats(Ints(a) & Ints(b)) : a > b ? a : b == b ? b : a; }
GW_INLINE Floats fmin(Floats a, Floats b) { return a == b ? Floats(Ints(a) | Ints(b)) : a < b ? a : b == b ? b : a; }

// Correctly rounded, as `/` is.
GW_INLINE Floats sqrt(Floats x) {
#if GW_LANES == 16
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif GW_LANES == 8
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < lanes; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

GW_INLINE Floats exp2(Floats x) {
  const Floats y = unit::ex2(x < -126 ? x * 0.5f : x);
  // Below -151 the square is zero. Not forming it spares the processor's slow path for results that underflow.
  const Floats root = x < -151 ? Floats{} : y;
  return root * (x < -126 ? root : splat(1));
}

GW_INLINE Floats fast_exp(Floats x) { return exp2(x * log2_e); }

GW_INLINE Floats fast_log2(Floats x) {
  const Floats y = unit::lg2(abs(x) < least_normal ? x * 0x1p24f : x);
  return abs(x) < least_normal ? y - 24 : y;
}

GW_INLINE Floats fast_log(Floats x) { return fast_log2(x) * ln_2; }

GW_INLINE Floats fast_divide(Floats a, Floats b) {
  const Floats scale = abs(b) < least_normal ? splat(0x1p24f) : splat(1);
  return unit::rcp(b * scale) * (a * scale);
}

GW_INLINE Floats turns_in(Floats angle) {
  return unit::towards_zero(__builtin_convertvector(abs(angle), Doubles) * 0.15915493667125701904);
}

GW_INLINE Floats fast_sin(Floats x) { return Floats(Ints(unit::sin(turns_in(x), 0)) ^ (Ints(x) & sign_mask)); }
GW_INLINE Floats fast_cos(Floats x) { return unit::sin(turns_in(x), 1); }

GW_INLINE Floats rsqrt(Floats x) {
  const Floats y = unit::rsqrt(abs(x) < least_normal ? x * 0x1p24f : x);
  return abs(x) < least_normal ? y * 4096 : y;
}

// exp(x) is their product. The compiler fuses it into a sum that follows: `1 + exp(x)` is `mad(power, rest, 1)`.
struct Exponential {
  Floats power, rest;
};

GW_INLINE Exponential exp_factors(Floats x) {
  Floats share = mad(x, 0x1.77313ap-8f, 0.5f);
  share = share > 0 ? smaller(share, splat(1)) : Floats{};
  // share * 252, rounded down, in the low bits of `shifted`.
  Floats shifted = mad(share, 252, 12582913);
  shifted = mad(share, 252, 12582913 - shifted) < 0 ? shifted - 1 : shifted;
  const Floats rest = mad(x, 1.925963033500011079e-08f, mad(x, log2_e, -(shifted - 12583039)));
  return {Floats(Ints(shifted) << 23), unit::ex2(rest)};
}

GW_INLINE Floats exp(Floats x) {
  const Exponential e = exp_factors(x);
  return e.power * e.rest;
}

GW_INLINE Floats log(Floats x) {
  const Floats normal = x < least_normal ? x * 0x1p23f : x;
  const Ints power = (Ints(normal) - 0x3F2AAAAB) & ~fraction_mask;
  const Floats m = Floats(Ints(normal) - power) - 1;
  const Floats series = horner(m, -0x1.0aa04ep-3f, 0.14084610342979431152f, -0.12148627638816833496f,
                               0.13980610668659210205f, -0.16684235632419586182f, 0.20012299716472625732f,
                               -0.24999669194221496582f, 0.33333182334899902344f, -0.5f);
  const Floats whole = mad(to_floats(power), 0x1p-23f, x < least_normal ? splat(-23) : Floats{});
  const Floats y = mad(whole, ln_2, mad(m, m * series, m));
  return x == 0 ? splat(-infinity) : Words(normal) >= exponent_mask ? mad(normal, infinity, infinity) : y;
}

GW_INLINE Floats erf(Floats x) {
  const Floats size = abs(x);
  const Floats near = horner(x * x, 8.4834944573231041431e-05f, -0.00082130916416645050049f, 0.0052134888246655464172f,
                             -0.026868773624300956726f, 0.11284004896879196167f, -0.37612664699554443359f,
                             0.12837915122509002686f);
  const Floats far = horner(size, 0x1.d69874p-14f, -0x1.5c00b6p-10f, 0x1.13233ep-7f, -0x1.49b334p-5f, 0x1.46aa32p-3f,
                            0x1.d369f2p-1f, 0x1.421428p-1f);
  return size >= 1.0029599666595458984f ? copysign(1 - unit::ex2(mad(far, -size, -size)), x) : mad(near, x, x);
}

GW_INLINE Floats tanh(Floats x) {
  const Floats size = abs(x), far = mad(unit::rcp(unit::ex2(size * 2.8853900432586669922f) + 1), -2, 1);
  const Floats near = horner(x * x, 0x1.01e104p-6f, -0.052303962409496307373f, 0.1331529766321182251f,
                             -0.33332768082618713379f, 0);
  return size >= 0.6f ? copysign(size >= 9.010913848876953125f ? splat(1) : far, x) : mad(x, near, x);
}

}  // namespace cuda
}  // namespace
}  // namespace gw
