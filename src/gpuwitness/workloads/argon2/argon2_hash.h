// A whole Argon2id hash (RFC 9106), less the filling of its memory, which the card and the CPU do differently.
#pragma once
#include "argon2.h"

namespace gw {

// Blocks are stored in the order in which one pass makes them: by slice, then lane, then index.
struct Argon2Shape {
  u32 lanes, passes, segment;

  GW_INLINE u32 blocks() const { return 4 * lanes * segment; }
  GW_INLINE u32 lane_of(u32 place) const { return place / segment % lanes; }
  GW_INLINE u32 column_of(u32 place) const { return lanes == 1 ? place : place / segment / lanes * segment + place % segment; }
  GW_INLINE u32 place(u32 lane, u32 column) const {
    return lanes == 1 ? column : (column / segment * lanes + lane) * segment + column % segment;
  }
  GW_INLINE u32 before(u32 lane, u32 column) const { return place(lane, (column ? column : 4 * segment) - 1); }

  // The place of the block that is mixed in, given the pseudo-random word (section 3.4.2).
  GW_INLINE u32 reference(u32 pass, u32 lane, u32 column, u64 random) const {
    const u32 index = column % segment, begun = column - index, done = pass ? 3 * segment : begun;
    const u32 other = done ? high(random) % lanes : lane;
    const u32 reach = argon2_reach(low(random), other == lane ? done + index - 1 : done - (index == 0));
    return place(other, pass ? (begun + segment + reach) % (4 * segment) : reach);
  }

  // Word `word` of the block that gives addresses to 128 steps of a segment (section 3.4.1.2).
  GW_INLINE u64 address_input(u32 word, u32 lane, u32 slice, u32 index) const {
    const u32 inputs[8] = {0, lane, slice, blocks(), passes, 2, index / block_words + 1, 0};
    return inputs[word < 7 ? word : 7];
  }
};

// What H0 hashes, which must fit one block of BLAKE2b.
struct Argon2Input {
  u64 words[16];
  u32 bytes;

  GW_INLINE u32 tag_bytes() const { return high(words[0]); }
  GW_INLINE Argon2Shape shape() const { return {low(words[0]), high(words[1]), low(words[1]) / 4 / low(words[0])}; }

  // One of a lane's first two blocks, with `number` XORed into the first 8 bytes of the password.
  GW_INLINE void seed_block(u64 number, u32 lane, u32 which, u64* out) const {
    u64 message[16];
    GW_UNROLL
    for (int i = 0; i < 16; i++) message[i] = words[i];
    message[3] ^= number << 32, message[4] ^= number >> 32;
    argon2_seed_block(message, bytes, lane, which, out);
  }
};

// H' of the final block, for a tag that is a multiple of 32 bytes. One loop, so that BLAKE2b is compiled once.
GW_INLINE void argon2_tag(const u64* block, u32 tag_bytes, u64* tag) {
  const u32 digest_bytes = tag_bytes < 64 ? tag_bytes : 64, steps = 9 + (tag_bytes - digest_bytes) / 32;
  u64 message[16], digest[8] = {};
  u32 carried = tag_bytes;  // The length comes first, and shifts the block by half a word.
  GW_NO_UNROLL
  for (u32 step = 0; step < steps; step++) {
    GW_UNROLL
    for (int i = 0; i < 16; i++) {
      const u64 word = step < 8 ? block[16 * step + i] : 0;
      message[i] = step > 8 && i < 8 ? digest[i % 8] : join(carried, low(word));
      carried = high(word);
    }
    blake2b_block(message, step < 8 ? 128 * (step + 1) : step == 8 ? 1028 : 64, step >= 8, digest_bytes, digest);
    GW_UNROLL
    for (u32 i = 0; i < 8; i++) {
      if (step >= 8 && i < (step + 1 < steps ? 4 : digest_bytes / 8)) tag[4 * (step - 8) + i] = digest[i];
    }
  }
}

}  // namespace gw
