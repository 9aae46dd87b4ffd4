// Vectors of float32, and how a card reads them from and rounds them to its narrower types.
#pragma once

#include "arithmetic/lanes.h"
#include "stock/library.h"

namespace gw {
namespace {

typedef std::uint16_t Shorts __attribute__((vector_size(2 * lanes)));

GW_INLINE Floats splat(float x) { return x - Floats{}; }

// a * b + c, rounded once.
GW_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if GW_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif GW_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  for (int i = 0; i < lanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// A card's float32 arithmetic gives this one NaN, whatever went in.
GW_INLINE Floats one_nan(Floats x) { return x == x ? x : Floats(all(magnitude_mask)); }

GW_INLINE Floats from_bf16(Shorts x) { return Floats(__builtin_convertvector(x, Words) << 16); }

GW_INLINE Shorts to_bf16(Floats x) {
  const Words bits = Words(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7FFF, Shorts);
}

GW_INLINE Floats from_f16(Shorts x) {
#if GW_LANES == 16
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x));
#elif GW_LANES == 8
  return _mm256_cvtph_ps(__m128i(x));
#else
  const Words bits = __builtin_convertvector(x, Words), size = (bits & 0x7FFF) << 13;
  const Words wide = size >= 0x0F800000 ? size | 0x7F800000 : Words(Floats(size) * 0x1p112f);
  return Floats(wide | (bits & 0x8000) << 16);
#endif
}

GW_INLINE Shorts to_f16(Floats x) {
  x = one_nan(x);
#if GW_LANES == 16
  return Shorts(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif GW_LANES == 8
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = Words(x) & 0x7FFFFFFF;
  // Adding a half leaves a subnormal's ten bits, rounded, at the foot of the word.
  const Words small = Words(Floats(size) + 0.5f) - 0x3F000000;
  const Words normal = smaller((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13, Words{} + 0x7C00);
  const Words code = size > 0x7F800000 ? Words{} + 0x7FFF : size < 0x38800000 ? small : normal;
  return __builtin_convertvector(code | (Words(x) >> 16 & 0x8000), Shorts);
#endif
}

// `count` numbers from element `at` on. The other lanes are zero. `type` is not f64.
GW_INLINE Floats read(Type type, const void* from, Int at, Int count = lanes) {
  if (type == f32) {
    if (count >= lanes) return load<Floats>(static_cast<const float*>(from) + at);
    Floats x{};
    std::memcpy(&x, static_cast<const float*>(from) + at, 4 * count);
    return x;
  }
  Shorts x{};
  if (count >= lanes) x = load<Shorts>(static_cast<const std::uint16_t*>(from) + at);
  else std::memcpy(&x, static_cast<const std::uint16_t*>(from) + at, 2 * count);
  return type == bf16 ? from_bf16(x) : from_f16(x);
}

// Stores the results of arithmetic, so every NaN is the card's own.
GW_INLINE void write(Type type, void* to, Int at, Floats x, Int count = lanes) {
  const auto put = [&](auto packed) {
    constexpr int size = sizeof packed / lanes;
    if (count >= lanes) std::memcpy(static_cast<char*>(to) + size * at, &packed, sizeof packed);
    else std::memcpy(static_cast<char*>(to) + size * at, &packed, size * count);
  };
  if (type == f32) put(one_nan(x));
  else put(type == bf16 ? to_bf16(x) : to_f16(x));
}

// The nearest numbers of that type.
GW_INLINE Floats rounded(Type type, Floats x) {
  return type == f32 ? x : type == bf16 ? from_bf16(to_bf16(x)) : from_f16(to_f16(x));
}

}  // namespace
}  // namespace gw
