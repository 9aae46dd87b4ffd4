// Builds the memory workload's table, walks its lanes, and reads it back for faults.
#include "table.h"
#include "tree.h"

using namespace gw;

constexpr u32 whole_warp = 0xffffffff;
constexpr u32 block_units = block_words / 2, chunk_units = chunk_words / 2;

// One thread for each of a chunk's first two blocks.
extern "C" __global__ void __launch_bounds__(128) seed_chunks(Bytes32 key, u32 first, u32 end, u64* table) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, chunk = first + thread / 2, which = thread % 2;
  if (chunk >= end) return;
  u64* block = table + u64(chunk) * chunk_words + which * block_words;
  argon2_first_block(key, chunk, chunk_blocks, chunk_passes, which, block);
}

// Odd weights, so that any change to one word changes a chunk's checksum.
GW_INLINE u64 weigh(ulonglong2 unit, u32 at) { return unit.x * (4 * at + 1) + unit.y * (4 * at + 3); }

// A block is 8 x 8 units of 16 bytes. Twisting each row by its number lets eight threads read a row each, or
// a column each, with no two in one bank.
GW_INLINE u32 twisted(u32 row, u32 column) { return 8 * row + (column ^ row); }

// Eight threads a chunk, four chunks a block, all passes in shared memory. Each thread permutes one row and
// then one column in registers, so nothing is shuffled.
extern "C" __global__ void __launch_bounds__(32) fill_chunks(u32 first, u32 end, ulonglong2* table, u64* sums) {
  __shared__ ulonglong2 memory[4 * chunk_units];
  const u32 me = threadIdx.x % 8, wanted = first + blockIdx.x * 4 + threadIdx.x / 8;
  // Threads past the end still keep step with their warp, on zeros.
  const bool real = wanted < end;
  ulonglong2* chunk = memory + threadIdx.x / 8 * chunk_units;
  ulonglong2* stored = table + u64(real ? wanted : first) * chunk_units;
  for (u32 row = 0; row < 8 * chunk_blocks; row++) {
    chunk[row / 8 * block_units + twisted(row % 8, me)] =
        real && row < 16 ? stored[8 * row + me] : make_ulonglong2(0, 0);
  }
  __syncwarp();
  u64 v[16], kept[16];
  GW_UNROLL
  for (u32 i = 0; i < 8; i++) {
    const ulonglong2 unit = chunk[block_units + twisted(me, i)];
    v[2 * i] = unit.x, v[2 * i + 1] = unit.y;
  }
  GW_NO_UNROLL
  for (u32 step = 2; step < chunk_blocks * chunk_passes; step++) {
    // A thread only ever mixes in rows that it wrote itself, so this shuffle is all the waiting needed.
    const u32 first_word = __shfl_sync(whole_warp, low(v[0]), 0, 8);
    const ulonglong2* other = chunk + chunk_reference(step, first_word) * block_units;
    ulonglong2* block = chunk + step % chunk_blocks * block_units;
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) {
      const ulonglong2 unit = other[twisted(me, i)], old = block[twisted(me, i)];
      v[2 * i] ^= unit.x, v[2 * i + 1] ^= unit.y;
      kept[2 * i] = v[2 * i] ^ old.x, kept[2 * i + 1] = v[2 * i + 1] ^ old.y;
    }
    argon2_permute(v);
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) block[twisted(me, i)] = make_ulonglong2(v[2 * i], v[2 * i + 1]);
    __syncwarp();
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) {
      const ulonglong2 unit = block[twisted(i, me)];
      v[2 * i] = unit.x, v[2 * i + 1] = unit.y;
    }
    argon2_permute(v);
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) block[twisted(i, me)] = make_ulonglong2(v[2 * i], v[2 * i + 1]);
    __syncwarp();
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) {
      const ulonglong2 unit = block[twisted(me, i)];
      v[2 * i] = unit.x ^ kept[2 * i], v[2 * i + 1] = unit.y ^ kept[2 * i + 1];
      block[twisted(me, i)] = make_ulonglong2(v[2 * i], v[2 * i + 1]);
    }
  }
  __syncwarp();
  u64 sum = 0;
  for (u32 row = 0; row < 8 * chunk_blocks; row++) {
    const ulonglong2 unit = chunk[row / 8 * block_units + twisted(row % 8, me)];
    if (real) stored[8 * row + me] = unit;
    sum += weigh(unit, 8 * row + me);
  }
  for (int apart = 4; apart; apart /= 2) sum += __shfl_xor_sync(whole_warp, sum, apart);
  if (real && me == 0) sums[wanted] = sum;
}

// One warp a lane, and so eight lanes a block. A thread has several loads in flight before it mixes the first.
GW_INLINE void walk(const ulonglong2* table, u32 pages, const Digest& seed, u32 lanes, u32 block, u64* ends) {
  const u32 lane = 8 * block + threadIdx.x / lane_words, slot = threadIdx.x % lane_words;
  if (lane >= lanes) return;
  const u32* words = reinterpret_cast<const u32*>(&seed) + slot % 4 * 2;
  u64 state = lane_start(join(words[0], words[1]), lane, slot);
  GW_NO_UNROLL
  for (u32 step = 0; step < lane_steps; step++) {
    u32 votes = lane_vote(state);
    GW_UNROLL
    for (int apart = 16; apart; apart /= 2) votes += __shfl_xor_sync(whole_warp, votes, apart);
    const ulonglong2* page = table + u64(lane_page(votes, pages)) * (page_words / 2) + slot;
    ulonglong2 units[8];
    GW_UNROLL
    for (int i = 0; i < 8; i++) units[i] = __ldg(page + lane_words * i);
    state += votes;
    GW_UNROLL
    for (int i = 0; i < 8; i++) state = lane_absorb(lane_absorb(state, units[i].x), units[i].y);
  }
  ends[u64(lane) * lane_words + slot] = state;
}

extern "C" __global__ void __launch_bounds__(256)
    walk_lanes(const ulonglong2* table, u32 pages, const Digest* seed, u32 lanes, u64* ends) {
  walk(table, pages, *seed, lanes, blockIdx.x, ends);
}

struct Wave {
  Digest seed, root;
};

struct Nonces {
  Bytes32 of[64];
};

// What the even waves share, and likewise the odd. A group is 256 lanes. Each count but `waves` wraps to zero.
struct Turn {
  u32 waves, groups, tickets, unused[5], blocks[256];
  Digest tops[256];
};

// Tells a whole block whether it is the last of `count` to come here. If so, it sees all that the others wrote.
GW_INLINE bool comes_last(u32* arrived, u32 count) {
  bool last = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrived, count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Walks and hashes the waves from `first` on, with up to 65,536 lanes each. `nonces` begin at wave `first + 2`.
// The last block of a group hashes it, and the last of a wave finishes its tree, while the next wave keeps the
// memory busy. Blocks take their work by ticket, so one only ever waits for blocks that have already started.
extern "C" __global__ void __launch_bounds__(256, 4)
    walk_waves(const ulonglong2* table, u32 pages, u32 lanes, u32 first, const Nonces nonces, Wave* waves,
               Turn* turns, u64* ends) {
  __shared__ Digest level[256];
  __shared__ u32 ticket;
  const u32 me = threadIdx.x, blocks = (lanes + 7) / 8, groups = (lanes + 255) / 256;
  if (me == 0) {
    ticket = atomicInc(&turns->tickets, gridDim.x - 1);
    const u32 wave = first + ticket / blocks;
    while (*static_cast<volatile u32*>(&turns[wave % 2].waves) < wave / 2) __nanosleep(1000);
    __threadfence();
  }
  __syncthreads();
  const u32 wave = first + ticket / blocks, block = ticket % blocks, group = block / 32;
  Turn& turn = turns[wave % 2];
  ends += wave % 2 * lanes * lane_words;
  walk(table, pages, waves[wave].seed, lanes, block, ends);

  const u32 leaves = min(lanes - 256 * group, 256u);
  if (!comes_last(turn.blocks + group, (leaves + 7) / 8)) return;
  if (me < leaves) level[me] = hash_leaf(reinterpret_cast<const uint4*>(ends + (256 * group + me) * lane_words), 2);
  climb(level, leaves, 8);
  if (me == 0) turn.tops[group] = level[0];

  if (!comes_last(&turn.groups, groups)) return;
  if (me < groups) level[me] = turn.tops[me];
  climb(level, groups, 8);
  if (me) return;
  const u32 later = ticket / blocks;
  waves[first + later].root = level[1] = level[0];
  GW_UNROLL
  for (int i = 0; i < 8; i++) reinterpret_cast<u32*>(level)[i] = nonces.of[later].word[i];
  waves[first + later + 2].seed = hash_pair(level);
  __threadfence();
  atomicAdd(&turn.waves, 1u);
}

// One warp a chunk: checks it against its sum and stores its complement. Run twice, with `flip` 0 and then
// all ones, it tries every cell both ways and leaves the table as it was. `found` counts the bad chunks and
// then lists the first `room` of them, whose contents go to `copies` just as they were read.
extern "C" __global__ void __launch_bounds__(256)
    scan_chunks(ulonglong2* table, const u64* sums, u32 chunks, u64 flip, u32 room, u32* found,
                ulonglong2* copies) {
  const u32 chunk = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, me = threadIdx.x % 32;
  if (chunk >= chunks) return;
  ulonglong2* stored = table + u64(chunk) * chunk_units + me;
  ulonglong2 units[chunk_units / 32];
  u64 sum = 0;
  GW_UNROLL
  for (u32 i = 0; i < chunk_units / 32; i++) units[i] = stored[32 * i];
  GW_UNROLL
  for (u32 i = 0; i < chunk_units / 32; i++) {
    stored[32 * i] = make_ulonglong2(~units[i].x, ~units[i].y);
    units[i] = make_ulonglong2(units[i].x ^ flip, units[i].y ^ flip);
    sum += weigh(units[i], 32 * i + me);
  }
  for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(whole_warp, sum, apart);
  if (sum == sums[chunk]) return;
  const u32 place = __shfl_sync(whole_warp, me == 0 ? atomicAdd(found, 1u) : 0u, 0);
  if (place >= room) return;
  if (me == 0) found[1 + place] = chunk;
  GW_UNROLL
  for (u32 i = 0; i < chunk_units / 32; i++) copies[place * chunk_units + 32 * i + me] = units[i];
}
