// Version 1 of the memory workload: what a chunk of the table is, and how a lane walks it.
#pragma once
#include "argon2.h"

namespace gw {

constexpr u32 chunk_blocks = 8, chunk_passes = 64, chunk_words = chunk_blocks * block_words;
constexpr u32 page_words = 512, lane_steps = 16, lane_words = 32;

// The block that Argon2id mixes into block `step % 8` in pass `step / 8`, given the block before's first word.
GW_INLINE u32 chunk_reference(u32 step, u64 first_word) {
  // Steps 2 and 3 take their addresses from the parameters alone, and for ours these are the answers.
  if (step < 4) return step == 2 ? 0 : 1;
  if (step < chunk_blocks) return argon2_reach(low(first_word), step - 1);
  return ((step | 1) + 1 + argon2_reach(low(first_word), 5 + step % 2)) % chunk_blocks;
}

// A lane's state is 32 words. Word `slot` starts as SplitMix64's finaliser of the seed and its place.
GW_INLINE u64 lane_start(u64 seed_word, u32 lane, u32 slot) {
  u64 x = seed_word + (u64(lane) * lane_words + slot + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The sum of these over the lane picks its next page.
GW_INLINE u32 lane_vote(u64 state) { return low(state) ^ high(state); }

GW_INLINE u32 lane_page(u32 votes, u32 pages) { return high(u64(votes) * pages); }

GW_INLINE u64 lane_absorb(u64 state, u64 word) {
  return rotate_right(state, 23) + u64(low(state ^ word)) * high(state ^ word);
}

}  // namespace gw
