// The counter-based generator Philox 4x32 (Salmon and others, 2011), with one counter in each lane.
#pragma once

#include "stock/floats.h"

namespace gw {
namespace {

typedef u64 WordPairs __attribute__((vector_size(4 * lanes)));

GW_INLINE Words lane_numbers() {
  Words numbers;
  for (int i = 0; i < lanes; i++) numbers[i] = i;
  return numbers;
}

// A 64-bit number in each lane.
struct Halves {
  Words low, high;
};

GW_INLINE Halves plus(u64 base, Words step) {
  const Words low = u32(base) + step;
  return {low, u32(base >> 32) - Words(low < step)};
}

GW_INLINE WordPairs even_products(WordPairs x, u32 factor) {
#if GW_LANES == 16
  return WordPairs(_mm512_maskz_mul_epu32(0xFF, __m512i(x), _mm512_set1_epi64(factor)));
#elif GW_LANES == 8
  return WordPairs(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(factor)));
#else
  return (x & 0xFFFFFFFF) * factor;
#endif
}

struct Draws {
  Words word[4];
};

template <int rounds = 10>
GW_INLINE Draws philox(u64 seed, Halves place, Halves stream) {
  // Even and odd lanes go apart, each in the low half of a pair. What lies in the high halves is never used.
  const Words start[4] = {place.low, place.high, stream.low, stream.high};
  WordPairs x[2][4];
  GW_UNROLL
  for (int i = 0; i < 4; i++) x[0][i] = WordPairs(start[i]), x[1][i] = WordPairs(start[i]) >> 32;
  u32 first_key = u32(seed), second_key = u32(seed >> 32);
  GW_UNROLL
  for (int round = 0; round < rounds; round++, first_key += 0x9E3779B9, second_key += 0xBB67AE85) {
    GW_UNROLL
    for (WordPairs* c : x) {
      const WordPairs p = even_products(c[0], 0xD2511F53), q = even_products(c[2], 0xCD9E8D57);
      c[0] = q >> 32 ^ (c[1] ^ WordPairs(Words{} + first_key)), c[1] = q;
      c[2] = p >> 32 ^ (c[3] ^ WordPairs(Words{} + second_key)), c[3] = p;
    }
  }
  Draws draws;
  GW_UNROLL
  for (int i = 0; i < 4; i++) draws.word[i] = Words((x[0][i] & 0xFFFFFFFF) | x[1][i] << 32);
  return draws;
}

// cuRAND's uniform number, in (0, 1].
GW_INLINE Floats unit_draw(Words word) { return __builtin_convertvector(word, Floats) * 0x1p-32f + 0x1p-33f; }

}  // namespace
}  // namespace gw
