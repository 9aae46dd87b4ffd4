// Deals rows of numbers to a card's threads, each of which folds its share into a running value. See folds.py.
#include <cmath>

#include "stock/library.h"

namespace gw {
namespace {

// As `Fold` in folds.py numbers them.
enum Fold : Int { add, multiply, add_product, greatest, least, moments, moments_by_inverse };

// Steps are in elements. A thread takes `run` neighbours at a time. The moments' three parts lie `part_step` apart.
struct Deal {
  Int rows, length, threads, run, part_step, state_step, thread_step, row_step, other_step;
};

template <class T, class Step>
void deal(const Deal& d, T* states, const T* x, const T* other, Step step) {
  in_parallel(d.rows, (1 << 16) / d.length, [&](Int begin, Int end) {
    for (Int row = begin; row < end; row++) {
      T* __restrict const state = states + row * d.state_step;
      const T *const a = x + row * d.row_step, *const b = other + row * d.other_step;
      for (Int first = 0; first < d.length; first += d.threads * d.run) {
        const Int count = std::min(d.threads * d.run, d.length - first);
        if (d.run == 1 && d.thread_step == 1) {
#pragma omp simd
          for (Int t = 0; t < count; t++) step(state + t, a[first + t], b[first + t]);
          continue;
        }
        for (Int turn = 0; turn < d.run; turn++) {
          const Int busy = (count - turn + d.run - 1) / d.run, at = first + turn;
#pragma omp simd
          for (Int t = 0; t < busy; t++) step(state + t * d.thread_step, a[at + t * d.run], b[at + t * d.run]);
        }
      }
    }
  });
}

template <class T>
void fold_as(Fold fold, const Deal& d, void* states, const void* x, const void* other) {
  const auto with = [&](auto step) {
    deal(d, static_cast<T*>(states), static_cast<const T*>(x), static_cast<const T*>(other), step);
  };
  const auto moments_with = [&](auto moved) {
    with([&, apart = d.part_step](T* s, T a, T) {
      const T delta = a - s[0];
      s[0] = moved(s[0], delta, s[2 * apart] += 1);
      s[apart] = std::fma(delta, a - s[0], s[apart]);
    });
  };
  switch (fold) {
    case add: return with([](T* s, T a, T) { *s += a; });
    case multiply: return with([](T* s, T a, T) { *s *= a; });
    case add_product: return with([](T* s, T a, T b) { *s = std::fma(a, b, *s); });
    case greatest: return with([](T* s, T a, T) { *s = *s != *s || *s > a ? *s : a; });
    case least: return with([](T* s, T a, T) { *s = *s != *s || *s < a ? *s : a; });
    case moments: return moments_with([](T mean, T delta, T count) { return mean + delta / count; });
    case moments_by_inverse: return moments_with([](T mean, T delta, T n) { return std::fma(delta, 1 / n, mean); });
  }
}

}  // namespace

GW_KERNEL fold(Fold fold, Type type, const Deal* deal, void* states, const void* x, const void* other) {
  (type == f64 ? fold_as<double> : fold_as<float>)(fold, *deal, states, x, other);
}

}  // namespace gw
