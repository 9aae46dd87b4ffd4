// The card's draws. Each of a launch's `threads` has a stream of its own; their count is a multiple of 256.
#include "stock/functions.h"
#include "stock/philox.h"

namespace gw {
namespace {

using namespace cuda;

typedef std::uint8_t Flags __attribute__((vector_size(lanes)));

// As `Law` in draws.py numbers them.
enum Law : Int { words, units, uniform, bernoulli, exponential, geometric, cauchy, normal, log_normal };

struct Launch {
  u64 seed, offset;
  Int threads;

  Draws draws(Int first_thread, Int call) const {
    return philox(seed, plus(offset / 4 + call, Words{}), plus(first_thread, lane_numbers()));
  }
};

void box_muller(Words first, Words second, Floats* pair) {
  constexpr float step = 0x1p-32f * 6.2831855f;
  const Floats radius = sqrt(-2 * log(unit_draw(first)));
  const Floats angle = mad(__builtin_convertvector(second, Floats), step, step / 2);
  pair[0] = fast_sin(angle) * radius, pair[1] = fast_cos(angle) * radius;
}

Floats shaped(Law law, Type type, Floats x, float a, float b) {
  constexpr float half_step = 0x1p-24f;
  switch (law) {
    case uniform: {
      const Floats y = rounded(type, mad(x, rounded(type, splat(b - a)), a));
      return y == b ? splat(a) : y;
    }
    case bernoulli: return x < a ? splat(1) : Floats{};
    case exponential: return -1 / a * (x >= 1 - half_step ? splat(-half_step) : fast_log(x));
    case geometric: {
      Floats y = fast_log(x) / fast_log(splat(1 - a));
      for (int i = 0; i < lanes; i++) y[i] = __builtin_ceilf(y[i]);
      return y;
    }
    case cauchy: {
      const Floats angle = 3.14159265f * (larger(smaller(x, splat(1 - 2 * half_step)), splat(2 * half_step)) - 0.5f);
      return mad(b, fast_divide(fast_sin(angle), fast_cos(angle)), a);
    }
    case normal: return mad(x, b, a);
    case log_normal: return fast_exp(mad(x, b, a));
    default: return x;
  }
}

// Calls `work(first_thread, turn)` for each vector of threads, where a thread makes `width` numbers in a turn.
template <class Work>
void each_turn(const Launch& launch, Int count, Int width, Work&& work) {
  const Int turns = (count - 1) / (launch.threads * width) + 1;
  in_parallel(turns * launch.threads, 1 << 14, [&](Int begin, Int end) {
    Int turn = begin / launch.threads, thread = begin % launch.threads;
    for (Int i = begin; i < end; i += lanes, thread += lanes) {
      if (thread == launch.threads) thread = 0, turn++;
      work(thread, turn);
    }
  });
}

}  // namespace

// A thread's four numbers lie `threads` apart.
GW_KERNEL draw(const Launch* launch, Law law, double a, double b, Type type, void* out, Int count) {
  const Int threads = launch->threads;
  each_turn(*launch, count, 4, [&](Int thread, Int turn) {
    Int at = 4 * turn * threads + thread;
    if (at >= count) return;
    const Draws draws = launch->draws(thread, turn);
    Floats x[4];
    for (int i = 0; i < 4 && at < count; i++, at += threads) {
      if (law < normal) x[i] = unit_draw(draws.word[i]);
      else if (i % 2 == 0) box_muller(draws.word[i], draws.word[i + 1], x + i);
      if (law == words) std::memcpy(static_cast<u32*>(out) + at, &draws.word[i], 4 * smaller<Int>(lanes, count - at));
      else write(type, out, at, shaped(law, type, x[i], float(a), float(b)), count - at);
    }
  });
}

// One thread's first words, in whole fours.
GW_KERNEL stream_words(const Launch* launch, Int thread, u32* out, Int count) {
  for (Int i = 0; i < count; i += 4) {
    const Draws draws = launch->draws(thread, i / 4);
    for (int j = 0; j < 4; j++) out[i + j] = draws.word[j][0];
  }
}

// A thread takes `width` neighbours, 2, 4 or 8, and `width` divides `count`. A width of 1 is laid out as `draw` is.
GW_KERNEL dropout_mask(const Launch* launch, double keep, Int width, std::uint8_t* mask, Int count) {
  const Int threads = launch->threads;
  const auto put = [&](Int at, const auto& flags, Int size) {
    if (at + size <= count) std::memcpy(mask + at, &flags, size);
    else if (at < count) std::memcpy(mask + at, &flags, count - at);
  };
  const auto kept = [&](Int thread, Int call) {
    const Draws draws = launch->draws(thread, call);
    Words bytes = {};
    GW_UNROLL
    for (int i = 0; i < 4; i++) bytes |= Words(unit_draw(draws.word[i]) < float(keep)) & 1u << 8 * i;
    return bytes;
  };
  each_turn(*launch, count, width == 1 ? 4 : width, [&](Int thread, Int turn) {
    const Int at = width == 1 ? 4 * turn * threads + thread : (turn * threads + thread) * width;
    if (at >= count) return;
    const Words first = kept(thread, width == 8 ? 2 * turn : turn);
    if (width == 1) {
      for (int i = 0; i < 4; i++) put(at + i * threads, __builtin_convertvector(first >> 8 * i, Flags), lanes);
    } else if (width == 2) {
      put(at, __builtin_convertvector(first, Shorts), 2 * lanes);
    } else if (width == 4) {
      put(at, first, 4 * lanes);
    } else {
      typedef u64 Eights __attribute__((vector_size(8 * lanes)));
      const Eights second = __builtin_convertvector(kept(thread, 2 * turn + 1), Eights);
      put(at, __builtin_convertvector(first, Eights) | second << 32, 8 * lanes);
    }
  });
}

// FlashAttention's mask, (heads, rows, columns) in whole tiles of 16 x 32. Each lane of a warp draws 16 bytes a tile.
GW_KERNEL tile_mask(const Launch* launch, Int first_head, Int most, std::uint8_t* mask, Int heads, Int rows,
                    Int columns) {
  in_parallel(heads * rows / 16, (1 << 13) / columns, [&](Int begin, Int end) {
    for (Int band = begin; band < end; band++) {
      const u64 offset = launch->offset + (first_head + band / (rows / 16)) * 32;
      for (Int left = 0; left < columns; left += 32) {
        const Halves tile = {Words{} + u32(band % (rows / 16)), Words{} + u32(left / 32)};
        for (int first = 0; first < 32; first += lanes) {
          const Draws draws = philox<7>(launch->seed, plus(offset + first, lane_numbers()), tile);
          for (int lane = first; lane < first + lanes; lane++) {
            std::uint8_t* const corner = mask + (16 * band + lane / 4) * columns + left + lane % 4 * 2;
            GW_UNROLL
            for (int i = 0; i < 16; i++) {
              const Int byte = draws.word[i / 4][lane - first] >> i % 4 * 8 & 255;
              corner[i / 2 % 2 * 8 * columns + i / 4 * 8 + i % 2] = byte <= most;
            }
          }
        }
      }
    }
  });
}

// Whether each number of the first stream is above `share`, from the launch's offset on. `count` is whole vectors.
GW_KERNEL stream_mask(const Launch* launch, double share, std::uint8_t* mask, Int count) {
  in_parallel(count / 4, 1 << 14, [&](Int begin, Int end) {
    for (Int call = begin; call < end; call += lanes) {
      const Draws draws = philox(launch->seed, plus(launch->offset / 4 + call, lane_numbers()), Halves{Words{}, Words{}});
      Words bytes = {};
      GW_UNROLL
      for (int i = 0; i < 4; i++) bytes |= Words(unit_draw(draws.word[i]) > float(share)) & 1u << 8 * i;
      std::memcpy(mask + 4 * call, &bytes, sizeof bytes);
    }
  });
}

GW_KERNEL masked_scale(Type type, const void* x, const std::uint8_t* mask, double scale, void* y, Int count) {
  in_parallel(count, 1 << 17, [&](Int begin, Int end) {
    for (Int i = begin; i < end; i += lanes) {
      Flags flags = {};
      if (i + lanes <= end) flags = load<Flags>(mask + i);
      else std::memcpy(&flags, mask + i, end - i);
      const Floats factor = to_floats(__builtin_convertvector(__builtin_convertvector(flags, Shorts), Ints));
      write(type, y, i, read(type, x, i, end - i) * factor * float(scale), end - i);
    }
  });
}

}  // namespace gw
