// Many Argon2id hashes at once. The memory bus bounds them, so the aim is to keep blocks off it.
#include "argon2_hash.h"

using namespace gw;

// The workload's shape. RFC 9106's vector needs another.
#ifndef LANES
#define LANES 1
#define PASSES 1
#endif
#ifndef SEGMENT
#define SEGMENT 256
#endif
// The newest blocks of a hash stay in shared memory, and are written out only as they leave it, so that L2
// holds the next newest. References lean to the new: the last k of 1,024 get 2 * sqrt(k / 1024) of them.
// But a longer ring leaves room for fewer warps, and on an H200 two blocks were fastest.
#ifndef RING
#define RING 2
#endif
// Whether a block that is read back is marked to leave L2 first.
#ifndef STREAMED
#define STREAMED 1
#endif

constexpr u32 whole_warp = 0xffffffff, block_units = block_words / 2;

// A block is 8 x 8 units of 16 bytes, and each of eight threads holds one column. Twisting each row by its
// number lets them read a row each, or a column each, with no two in one bank.
GW_INLINE u32 twisted(u32 row, u32 column) { return 8 * row + (column ^ row); }

template <class Unit>
GW_INLINE void mix_in(u64 (&v)[16], Unit unit) {
  GW_UNROLL
  for (u32 i = 0; i < 8; i++) {
    const ulonglong2 each = unit(i);
    v[2 * i] ^= each.x, v[2 * i + 1] ^= each.y;
  }
}

GW_INLINE ulonglong2 unit_of(const u64 (&v)[16], u32 i) { return make_ulonglong2(v[2 * i], v[2 * i + 1]); }

// The compression function after its first XOR. A thread touches only its own column of `scratch` outside this.
GW_INLINE void compress(u64 (&v)[16], ulonglong2* scratch, u32 me) {
  u64 row[16] = {}, column[16] = {};
  GW_UNROLL
  for (u32 i = 0; i < 8; i++) scratch[twisted(i, me)] = unit_of(v, i);
  __syncwarp();
  mix_in(row, [&](u32 i) { return scratch[twisted(me, i)]; });
  argon2_permute(row);
  GW_UNROLL
  for (u32 i = 0; i < 8; i++) scratch[twisted(me, i)] = unit_of(row, i);
  __syncwarp();
  mix_in(column, [&](u32 i) { return scratch[twisted(i, me)]; });
  argon2_permute(column);
  mix_in(v, [&](u32 i) { return unit_of(column, i); });
}

// The pseudo-random words of the first half pass, by place. They are the same for every hash.
extern "C" __global__ void __launch_bounds__(32) draw_addresses(u64* randoms) {
  __shared__ ulonglong2 scratch[4 * block_units];
  constexpr Argon2Shape shape{LANES, PASSES, SEGMENT};
  const u32 me = threadIdx.x % 8, segment = blockIdx.x, index = (4 * blockIdx.y + threadIdx.x / 8) * block_words;
  u64 v[16] = {};
  for (u32 i = 0; i < 2; i++) v[i] = shape.address_input(2 * me + i, segment % LANES, segment / LANES, index);
  GW_NO_UNROLL
  for (u32 twice = 0; twice < 2; twice++) compress(v, scratch + threadIdx.x / 8 * block_units, me);
  GW_UNROLL
  for (u32 i = 0; i < 16; i++) {
    const u32 at = index + i / 2 * 16 + 2 * me + i % 2;
    if (at < SEGMENT) randoms[segment * SEGMENT + at] = v[i];
  }
}

// One thread for each of a lane's first two blocks.
extern "C" __global__ void __launch_bounds__(64) seed_hashes(Argon2Input input, u64 first, u32 count, u64* seeds) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, hash = thread / (2 * LANES);
  if (hash < count) input.seed_block(first + hash, thread / 2 % LANES, thread % 2, seeds + u64(thread) * block_words);
}

// Eight threads a hash, four hashes a block, and hash after hash in the same memory. `count` is a multiple of
// four. Each final block replaces its hash's first seed. A thread reads only what it wrote itself.
extern "C" __global__ void __launch_bounds__(32)
    fill_hashes(u32 count, const u64* __restrict__ randoms, ulonglong2* seeds, ulonglong2* memory) {
  __shared__ ulonglong2 rings[4 * RING * block_units];
  constexpr Argon2Shape shape{LANES, PASSES, SEGMENT};
  constexpr u32 blocks = 4 * LANES * SEGMENT;
  static_assert(RING < blocks, "a block must leave the ring before the next pass comes to it");
  const u32 me = threadIdx.x % 8, slot = 4 * blockIdx.x + threadIdx.x / 8;
  ulonglong2* ring = rings + threadIdx.x / 8 * RING * block_units;
  ulonglong2* stored = memory + u64(slot) * blocks * block_units + me;
  for (u32 hash = slot; hash < count; hash += 4 * gridDim.x) {
    ulonglong2* own = seeds + u64(hash) * 2 * LANES * block_units + me;
    u64 v[16] = {};
    u32 step = 0;
    const auto fetch = [&](u32 place, u64(&out)[16]) {
      const u32 age = (step + blocks - 1 - place) % blocks + 1;
      const ulonglong2 *near = ring + (step - age) % RING * block_units, *far = stored + place * block_units;
      GW_UNROLL
      for (u32 i = 0; i < 8; i++) {
        const ulonglong2 unit = age <= RING ? near[twisted(i, me)] : STREAMED ? __ldcs(far + 8 * i) : __ldcg(far + 8 * i);
        out[2 * i] = unit.x, out[2 * i + 1] = unit.y;
      }
    };
    GW_NO_UNROLL
    for (; step < PASSES * blocks; step++) {
      const u32 pass = PASSES > 1 ? step / blocks : 0, place = step % blocks;
      const u32 lane = shape.lane_of(place), column = shape.column_of(place);
      const bool given = pass == 0 && column < 2;
      u64 other[16], old[16];
      if (!given) {
        if (LANES > 1) fetch(shape.before(lane, column), v);
        u64 random = __shfl_sync(whole_warp, LANES > 1 ? v[0] : low(v[0]), 0, 8);
        if (pass == 0 && column < 2 * SEGMENT) random = randoms[place];
        fetch(shape.reference(pass, lane, column, random), other);
        if (pass) fetch(place, old);
      }
      ulonglong2* newest = ring + step % RING * block_units;
      if (step >= RING) {
        ulonglong2* leaving = stored + (step - RING) % blocks * block_units;
        GW_UNROLL
        for (u32 i = 0; i < 8; i++) leaving[8 * i] = newest[twisted(i, me)];
      }
      if (given) {
        GW_UNROLL
        for (u32 i = 0; i < 16; i++) v[i] = 0;
        mix_in(v, [&](u32 i) { return own[(2 * lane + column) * block_units + 8 * i]; });
      } else {
        mix_in(v, [&](u32 i) { return unit_of(other, i); });
        compress(v, newest, me);
        if (pass) mix_in(v, [&](u32 i) { return unit_of(old, i); });
      }
      GW_UNROLL
      for (u32 i = 0; i < 8; i++) newest[twisted(i, me)] = unit_of(v, i);
    }
    for (u32 lane = 0; lane + 1 < LANES; lane++) {
      u64 last[16];
      fetch(shape.before(lane, 0), last);
      mix_in(v, [&](u32 i) { return unit_of(last, i); });
    }
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) own[8 * i] = unit_of(v, i);
  }
}

extern "C" __global__ void __launch_bounds__(64) tag_hashes(const u64* seeds, u32 count, u32 tag_bytes, u64* tags) {
  const u32 hash = blockIdx.x * blockDim.x + threadIdx.x;
  if (hash < count) argon2_tag(seeds + u64(hash) * 2 * LANES * block_words, tag_bytes, tags + u64(hash) * tag_bytes / 8);
}
