// The benchmark's own kernels, and those that witness its outputs. challenges/bench.py has their CPU twins.
#include "drawn.h"

using namespace gw;

GW_INLINE u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void __launch_bounds__(256) copy_words(u32 count, const uint4* source, uint4* target) {
  const u32 at = thread_number();
  if (at < count) target[at] = source[at];
}

extern "C" __global__ void __launch_bounds__(256)
    e4m3_to_bf16(u32 count, const unsigned char* source, unsigned short* target) {
  const u32 at = thread_number();
  if (at < count) target[at] = __float_as_uint(widen(source, at, 4, 3)) >> 16;
}

extern "C" __global__ void __launch_bounds__(256)
    scatter(u32 count, const float* values, const u32* places, u32 bins, float* sums) {
  const u32 at = thread_number();
  if (at < count) atomicAdd(sums + (places[at] & (bins - 1)), values[at]);
}

// About 2^((score - top) / 128), from correctly rounded steps alone, so that a CPU gets the same bits.
GW_INLINE float weigh(float score, float top) {
  const float x = fmaxf(__fmul_rn(__fsub_rn(score, top), 0x1p-7f), -60.0f), whole = floorf(x);
  const float part = __fsub_rn(x, whole);
  float power = 0x1.bcp-7f;
  power = __fadd_rn(__fmul_rn(power, part), 0x1.aap-5f);
  power = __fadd_rn(__fmul_rn(power, part), 0x1.ee8p-3f);
  power = __fadd_rn(__fmul_rn(power, part), 0x1.62dp-1f);
  power = __fadd_rn(__fmul_rn(power, part), 1.0f);
  return __fmul_rn(power, __uint_as_float(u32(int(whole) + 127) << 23));
}

// One warp a row. The total is kept in whole units of 2^-30, so that its order does not matter.
extern "C" __global__ void __launch_bounds__(256)
    softmax(u32 count, const float* scores, u32 columns, unsigned short* weights) {
  if (thread_number() >= count) return;
  const u32 lane = threadIdx.x % 32;
  const u64 start = u64(thread_number() / 32) * columns;
  scores += start, weights += start;
  float top = scores[lane];
  for (u32 at = lane; at < columns; at += 32) top = fmaxf(top, scores[at]);
  for (int flip = 16; flip; flip /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, flip));
  long long total = 0;
  for (u32 at = lane; at < columns; at += 32) total += u32(__fmul_rn(weigh(scores[at], top), 0x1p30f));
  for (int flip = 16; flip; flip /= 2) total += __shfl_xor_sync(~0u, total, flip);
  const float share = __fdiv_rn(0x1p30f, __ll2float_rn(total));
  for (u32 at = lane; at < columns; at += 32) {
    const u32 bits = __float_as_uint(__fmul_rn(weigh(scores[at], top), share));
    weights[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

// out = matrix . vectors, in float64 and with no tensor core. `vectors` and `out` are `width` wide.
// The matrix is of bf16, float32 or float64, as `code_bytes` says.
extern "C" __global__ void __launch_bounds__(256)
    project(u32 count, const void* matrix, u32 code_bytes, u32 row_step, u32 column_step, u32 columns,
            const double* vectors, u32 width, double* out) {
  const u32 at = thread_number();
  if (at >= count) return;
  double sum = 0;
  for (u32 column = 0; column < columns; column++) {
    const u64 place = u64(at / width) * row_step + u64(column) * column_step;
    const double value =
        code_bytes == 8 ? static_cast<const double*>(matrix)[place] : widen(matrix, place, 8, 8 * code_bytes - 9);
    sum += value * vectors[column * width + at % width];
  }
  out[at] = sum;
}

struct Tally {
  u64 differences;
  u32 largest;  // The bits of a float that is not negative, which sort as it does.
  u32 unused;
};

// Lists each word of `later` that is not `first`'s, while there is room. Then spoils `later`, so that a run
// that writes nothing cannot pass on what the last one left.
extern "C" __global__ void __launch_bounds__(256)
    compare(u32 count, const uint4* first, uint4* later, u32 run, u32 room, Tally* tally) {
  const u32 at = thread_number();
  if (at >= count) return;
  const uint4 x = first[at], y = later[at];
  later[at] = make_uint4(~x.x, ~x.y, ~x.z, ~x.w);
  const u32 xs[4] = {x.x, x.y, x.z, x.w}, ys[4] = {y.x, y.y, y.z, y.w};
  GW_UNROLL
  for (u32 i = 0; i < 4; i++) {
    if (xs[i] == ys[i]) continue;
    atomicMax(&tally->largest, __float_as_uint(__uint_as_float(xs[i]) - __uint_as_float(ys[i])) & 0x7fffffff);
    const u64 slot = atomicAdd(&tally->differences, u64(1));
    if (slot < room) reinterpret_cast<uint4*>(tally + 1)[slot] = make_uint4(run, 4 * at + i, xs[i], ys[i]);
  }
}

// One thread a patch of 32 x 32: redoes one of its outputs as one chain, and counts it if it differs.
extern "C" __global__ void __launch_bounds__(256)
    count_unchained(u32 count, const void* a, const void* b, const u32* c, u32 columns, u32 depth,
                    int exponent_bits, int mantissa_bits, Design design, u32* wrong) {
  const u32 patch = thread_number(), across = columns / 32;
  if (patch >= count) return;
  const u64 row = patch / across * 32 + patch / across * 5 % 32, column = patch % across * 32 + patch * 13 % 32;
  const float sum = one_chain(a, b, row, column, depth, exponent_bits, mantissa_bits, design);
  if (__float_as_uint(sum) != c[row * columns + column]) atomicAdd(wrong, 1u);
}
