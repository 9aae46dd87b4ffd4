// Version 2 of the die probe. Any change to `race`, `settle` or `time_atomics` makes old readings incomparable.
#include "words.h"

using namespace gw;

typedef unsigned short u16;

GW_INLINE u32 sm_id() {
  u32 id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}
GW_INLINE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
GW_INLINE u32 now_ns_low() {
  u32 time;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}
GW_INLINE u32 now_cycles() {
  u32 cycles;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
  return cycles;
}

// Every block does the same arithmetic and then draws a ticket, so faster SMs draw lower ones.
// A result is the ticket, with the SM's id above it.
extern "C" __global__ void race(u32 steps, u32* counter, u32* results) {
  float x = threadIdx.x;
  for (u32 step = 0; step < steps; step++) x = fmaf(x, 0.9999f, 0.5f);
  if (x == 0.25f) *counter = 0;  // Never, but the compiler cannot know it, so the work comes before the ticket.
  if (threadIdx.x == 0) results[blockIdx.x] = atomicAdd(counter, 1u) | sm_id() << 16;
}

// Sums the tickets of `launches` races by block, and by SM. An SM has two totals: tickets and blocks run.
extern "C" __global__ void tally(const u32* results, u32 blocks, u32 launches, u64* by_block, u64* by_sm) {
  const u32 block = blockIdx.x * blockDim.x + threadIdx.x;
  if (block >= blocks) return;
  u64 sum = 0;
  for (u32 launch = 0; launch < launches; launch++) {
    const u32 result = results[u64(launch) * blocks + block], ticket = result & 0xffff, sm = result >> 16;
    sum += ticket;
    atomicAdd(by_sm + 2 * sm, u64(ticket));
    atomicAdd(by_sm + 2 * sm + 1, u64(1));
  }
  by_block[block] = sum;
}

// One block an SM. Its first thread adds up the nanoseconds and the cycles since the start, by SM and mark,
// while the other warps multiply. It stays until `stay_ns`, so a slow host's pause before the next launch adds little.
extern "C" __global__ void settle(u32 steps, u32 marks, u32 mark_ns, u32 stay_ns, u64* totals) {
  if (threadIdx.x >= 32) {
    float y = threadIdx.x * 0.001f;
    for (u32 step = 0; step < steps; step++) y = fmaf(y, y, -1.9f);  // Wanders within 2 of zero.
    if (y == 7.25f) *totals = 0;  // Never, but it keeps the work.
  }
  if (threadIdx.x) return;
  u64* const own = totals + 2 * marks * sm_id();
  u32 start, time;
  for (const u32 before = now_ns_low(); (start = now_ns_low()) == before;) {}
  const u32 first_cycle = now_cycles();
  for (u32 mark = 0; mark < marks; mark++) {
    while ((time = now_ns_low()) - start < (mark + 1) * mark_ns) {}
    const u32 cycles = now_cycles() - first_cycle;
    atomicAdd(own + 2 * mark, u64(time - start));
    atomicAdd(own + 2 * mark + 1, u64(cycles));
  }
  while (now_ns_low() - start < stay_ns) {}
}

// The first block to land on `sm` times four round trips to each address, with the rest of the card idle.
// No block waits for another, so this ends however few of them the card runs at once.
extern "C" __global__ void time_atomics(u32 sm, u32* claim, u32* zeros, u32 stride, u32 addresses, u16* cycles) {
  if (sm_id() != sm) {
    __nanosleep(2000);  // Holds its place, so that later blocks go to other SMs.
    return;
  }
  if (atomicExch(claim, 1u)) return;
  for (u32 i = 0; i < addresses; i++) {
    // Each atomic returns 0, and its address waits for the one before. The first brings the line into L2.
    u32* const address = zeros + u64(i) * stride;
    u32 zero = atomicAdd(address, 0u);
    if (zero) return;  // The branch holds the clock back until the atomic has returned.
    const long long start = clock64();
    GW_UNROLL
    for (int trip = 0; trip < 4; trip++) zero = atomicAdd(address + zero, 0u);
    if (zero) return;
    cycles[i] = u16(min(clock64() - start, 65535ll));
  }
}

// Watches the clock. A jump of over `gap_ns` is time that the card gave to another process.
extern "C" __global__ void watch_clock(u64 duration_ns, u64 gap_ns, u64* lost_and_whole_ns) {
  const u64 start = now_ns();
  u64 last = start, lost = 0;
  while (last - start < duration_ns) {
    const u64 time = now_ns();
    if (time - last > gap_ns) lost += time - last;
    last = time;
  }
  lost_and_whole_ns[0] += lost, lost_and_whole_ns[1] += last - start;
}
