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
// This many blocks of a hash stay in shared memory, and are written out only as they leave it. In the second
// half they are the newest, to which references lean. More of them leave room for fewer warps.
#ifndef RING
#define RING 6
#endif

constexpr u32 whole_warp = 0xffffffff, block_units = block_words / 2;
constexpr u32 planned = 2 * LANES * SEGMENT, none = 0xffffffff;

// One step of the first half pass, whose references are the same for every hash.
struct alignas(16) Step {
  u32 reference, leaving;     // Places. The block that leaves gives its slot to the new one.
  unsigned char found, slot;  // Slots. A reference that is not in one is found at RING.
  u32 again;                  // For planning: the next step with this reference.
};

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

GW_INLINE void prefetch(const ulonglong2* line) {
#ifdef __CUDACC_RTC__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(line));
#endif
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

// One thread. Knowing every reference, it keeps the blocks that are needed soonest (Belady's rule), and ends
// with the newest in turn, as the second half wants them. `first_use` is scratch.
extern "C" __global__ void plan_steps(const u64* randoms, u32* first_use, Step* steps) {
  constexpr Argon2Shape shape{LANES, PASSES, SEGMENT};
  for (u32 place = 0; place < planned; place++) first_use[place] = none;
  for (u32 place = planned; place-- > 0;) {
    const u32 column = shape.column_of(place);
    Step& step = steps[place];
    step.reference = step.again = none;
    if (column < 2) continue;
    step.reference = shape.reference(0, shape.lane_of(place), column, randoms[place]);
    step.again = first_use[step.reference], first_use[step.reference] = place;
  }
  u32 held[RING], due[RING];
  for (u32 slot = 0; slot < RING; slot++) held[slot] = due[slot] = none;
  for (u32 place = 0; place < planned; place++) {
    Step& step = steps[place];
    u32 found = RING, latest = 0;
    for (u32 slot = 0; slot < RING; slot++) {
      if (held[slot] == step.reference) found = slot, due[slot] = step.again;
      if (due[slot] > due[latest]) latest = slot;
    }
    // With several lanes, the block before is found by its age too.
    const u32 slot = LANES > 1 || place + RING >= planned ? place % RING : latest;
    step.found = found, step.slot = slot, step.leaving = held[slot];
    held[slot] = place, due[slot] = first_use[place];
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
    fill_hashes(u32 count, const Step* __restrict__ steps, ulonglong2* seeds, ulonglong2* memory) {
  __shared__ ulonglong2 rings[4 * RING * block_units];
  constexpr Argon2Shape shape{LANES, PASSES, SEGMENT};
  constexpr u32 blocks = 4 * LANES * SEGMENT;
  static_assert(RING < blocks, "a block must leave the ring before the next pass comes to it");
  const u32 me = threadIdx.x % 8, slot = 4 * blockIdx.x + threadIdx.x / 8;
  ulonglong2* ring = rings + threadIdx.x / 8 * RING * block_units;
  // The blocks that a warp's hashes make in one step lie together.
  constexpr u32 stride = 4 * block_units;
  ulonglong2* stored = memory + u64(slot / 4) * blocks * stride + slot % 4 * block_units + me;
  for (u32 hash = slot; hash < count; hash += 4 * gridDim.x) {
    ulonglong2* own = seeds + u64(hash) * 2 * LANES * block_units + me;
    u64 v[16] = {};
    u32 step = 0;
    const auto read = [&](u32 place, u32 found, u64(&out)[16]) {
      const ulonglong2 *near = ring + found * block_units, *far = stored + place * stride;
      GW_UNROLL
      for (u32 i = 0; i < 8; i++) {
        const ulonglong2 unit = found < RING ? near[twisted(i, me)] : __ldcg(far + 8 * i);
        out[2 * i] = unit.x, out[2 * i + 1] = unit.y;
      }
    };
    const auto by_age = [&](u32 place) {
      const u32 age = (step + blocks - 1 - place) % blocks + 1;
      return age <= RING ? (step - age) % RING : RING;
    };
    const auto fetch = [&](u32 place, u64(&out)[16]) { read(place, by_age(place), out); };
    Step next = steps[0];
    GW_NO_UNROLL
    for (; step < PASSES * blocks; step++) {
      const u32 pass = PASSES > 1 ? step / blocks : 0, place = step % blocks;
      const u32 lane = shape.lane_of(place), column = shape.column_of(place);
      const bool given = pass == 0 && column < 2;
      u64 other[16], old[16];
      if (LANES > 1 && !given) fetch(shape.before(lane, column), v);
      const u64 random = __shfl_sync(whole_warp, LANES > 1 ? v[0] : low(v[0]), 0, 8);
      Step now = next;
      if (step + 1 < planned) next = steps[step + 1];
      if (step >= planned) {
        now.reference = shape.reference(pass, lane, column, random), now.found = by_age(now.reference);
        now.slot = step % RING, now.leaving = step < RING ? none : (step - RING) % blocks;
      }
      if (!given) read(now.reference, now.found, other);
      if (pass) fetch(place, old);
      ulonglong2* newest = ring + now.slot * block_units;
      if (now.leaving != none) {
        ulonglong2* leaving = stored + now.leaving * stride;
        GW_UNROLL
        for (u32 i = 0; i < 8; i++) leaving[8 * i] = newest[twisted(i, me)];
      }
      if (step + 1 < planned && next.found == RING && next.reference != none)
        prefetch(stored - me + next.reference * stride + 8 * me);  // Each thread asks for one cache line.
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
