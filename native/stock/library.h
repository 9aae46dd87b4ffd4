// What every stock kernel shares: how Python calls it, and its threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "common/floats.h"

// A kernel takes only pointers, `Int` and double: see runtime/operators/stock/native.py.
#define GW_KERNEL extern "C" __attribute__((visibility("default"))) void

namespace gw {

using Int = std::int64_t;

// As `TYPES` in native.py numbers them.
enum Type : Int { f32, bf16, f16, f64 };

extern int thread_count;

// Calls `work(begin, end)` over 0..count in runs of `grain`, in the default floating-point modes. A run should
// take some 50 microseconds. The threads end with the call, so a forked process inherits nothing half-alive.
template <class Work>
void in_parallel(Int count, Int grain, Work&& work) {
  grain = std::max<Int>(grain, 1);
  std::atomic<Int> next{0};
  const auto take_runs = [&] {
    const DefaultFloats modes;
    for (Int begin; (begin = next.fetch_add(grain)) < count;) work(begin, std::min(begin + grain, count));
  };
  std::vector<std::thread> others;
  for (Int i = 1; i < thread_count && (i + 1) * grain <= count; i++) others.emplace_back(take_runs);
  take_runs();
  for (auto& other : others) other.join();
}

}  // namespace gw
