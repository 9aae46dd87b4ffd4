// Chains of 2048-bit Montgomery squarings, one to a thread, wholly in registers.
//
// The multiplier bounds them. Sharing a number among threads needs all 8,192 products of a multiplication;
// one thread can square with 6,176. Sums go column by column, so each product is one instruction and a carry.
#include "argon2.h"

using namespace gw;

// Words that one turn of the reduction clears. More means fewer carries to move, and more code to cache.
#ifndef DIGITS
#define DIGITS 8
#endif
// Blocks of 128 threads that must fit an SM: 2 allow a thread 255 registers, and 3 allow 168.
#ifndef RESIDENT
#define RESIDENT 3
#endif

constexpr int words = 64;

struct Modulus {
  u32 word[words];
  u32 inverse;  // Of its negative, modulo 2^32.
};

// A sum of 96 bits.
struct Column {
  u32 bottom, middle, top;

  GW_INLINE void add_product(u32 a, u32 b) {
    asm("mad.lo.cc.u32 %0, %3, %4, %0; madc.hi.cc.u32 %1, %3, %4, %1; addc.u32 %2, %2, 0;"
        : "+&r"(bottom), "+r"(middle), "+r"(top)
        : "r"(a), "r"(b));
  }
  GW_INLINE u64 carry() const { return join(middle, top); }
};

// Each product of two different words is taken once and doubled.
GW_INLINE void square(const u32 (&x)[words], u32 (&lower)[words], u32 (&upper)[words]) {
  u64 carry = 0;
  GW_UNROLL
  for (int k = 0; k < 2 * words; k++) {
    Column cross{};
    GW_UNROLL
    for (int i = 0; i < words; i++) {
      if (2 * i < k && k - i < words) cross.add_product(x[i], x[(k - i) % words]);
    }
    const u64 diagonal = u64(x[k / 2]) * x[k / 2];
    const u64 sum = carry + u32(cross.bottom << 1) + (k % 2 ? high(diagonal) : low(diagonal));
    if (k < words) lower[k] = low(sum);
    else upper[k - words] = low(sum);
    carry = high(sum) + (cross.carry() << 1 | cross.bottom >> 31);
  }
}

// x becomes (x + m N) / 2^2048 for the m that makes it whole, which is at most N.
GW_INLINE void reduce(u32 (&x)[words], const Modulus& modulus) {
  GW_NO_UNROLL
  for (int turn = 0; turn < words / DIGITS; turn++) {
    u32 m[DIGITS];
    u64 carry = 0;
    GW_UNROLL
    for (int k = 0; k < words + DIGITS; k++) {
      if (k < words) carry += x[k];
      Column sum{low(carry), high(carry), 0};
      GW_UNROLL
      for (int i = 0; i < DIGITS; i++) {
        if (i == k) m[i] = sum.bottom * modulus.inverse;
        if (i <= k && k - i < words) sum.add_product(m[i], modulus.word[(k - i) % words]);
      }
      if (k >= DIGITS) x[k - DIGITS] = sum.bottom;
      carry = sum.carry();
    }
  }
}

// out = a + b + carry, and returns the carry out. With b complemented and a carry of 1, it subtracts.
template <class Word>
GW_INLINE u32 add(u32 (&out)[words], const u32 (&a)[words], Word b, u32 carry) {
  GW_UNROLL
  for (int i = 0; i < words; i++) {
    const u64 sum = u64(a[i]) + b(i) + carry;
    out[i] = low(sum), carry = high(sum);
  }
  return carry;
}

// A chain starts from four BLAKE2b digests of the nonce, its number and 0 to 3, less the top bit.
extern "C" __global__ void __launch_bounds__(128) draw_bases(Bytes32 nonce, u32 count, u64* numbers) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, *k = nonce.word;
  if (thread / 4 >= count) return;
  const u64 message[16] = {join(k[0], k[1]), join(k[2], k[3]), join(k[4], k[5]), join(k[6], k[7]),
                           join(thread / 4, thread % 4)};
  u64 digest[8];
  blake2b(message, 40, digest);
  if (thread % 4 == 3) digest[7] &= ~0ull >> 1;
  GW_UNROLL
  for (int i = 0; i < 8; i++) numbers[8 * u64(thread) + i] = digest[i];
}

// Values stay under 2^2048, but not always under N.
extern "C" __global__ void __launch_bounds__(128, RESIDENT)
    square_chains(const Modulus modulus, u32 count, u32 steps, u32* numbers) {
  const u32 chain = blockIdx.x * blockDim.x + threadIdx.x;
  if (chain >= count) return;
  u32 x[words], lower[words], upper[words], *own = numbers + u64(chain) * words;
  GW_UNROLL
  for (int i = 0; i < words; i++) x[i] = own[i];
  GW_NO_UNROLL
  for (u32 step = 0; step < steps; step++) {
    square(x, lower, upper);
    reduce(lower, modulus);
    if (add(x, lower, [&](int i) { return upper[i]; }, 0)) add(x, x, [&](int i) { return ~modulus.word[i]; }, 1);
  }
  GW_UNROLL
  for (int i = 0; i < words; i++) own[i] = x[i];
}

// Leaves Montgomery's form, and takes the lesser of y and N - y.
extern "C" __global__ void __launch_bounds__(128) settle_chains(const Modulus modulus, u32 count, u32* numbers) {
  const u32 chain = blockIdx.x * blockDim.x + threadIdx.x;
  if (chain >= count) return;
  u32 y[words], negative[words], difference[words], *own = numbers + u64(chain) * words;
  GW_UNROLL
  for (int i = 0; i < words; i++) y[i] = own[i];
  reduce(y, modulus);
  add(negative, modulus.word, [&](int i) { return ~y[i]; }, 1);
  const bool larger = add(difference, y, [&](int i) { return ~negative[i]; }, 1);
  GW_UNROLL
  for (int i = 0; i < words; i++) own[i] = larger ? negative[i] : y[i];
}
