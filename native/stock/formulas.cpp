// Evaluates a pointwise formula over strided tensors. runtime/operators/stock/formulas.py writes the steps.
// Each step runs over one block of elements that stays in the first cache, so no operator needs code of its own.
#include <cmath>
#include <string_view>
#include <utility>

#include "stock/rarer_functions.h"

namespace gw {
namespace {

constexpr Int at_once = 256, grain = 256 * at_once;
constexpr Int boolean = f64 + 1;

// A value of the formula, for one block. A float64 value takes two slots.
struct alignas(64) Slot {
  float numbers[at_once];
};

// `name` is up to eight letters. `to`, `a`, `b` and `c` are slots, but for the steps that `formula` names.
struct Step {
  Int name, wide, to, a, b, c;
};

constexpr Int named(std::string_view letters) {
  Int name = 0;
  for (char letter : letters) name = name << 8 | letter;
  return name;
}

using Loop = void (*)(void* to, const void* a, const void* b, const void* c, Int count);

#define GW_LOOP(V, expression)                                                                                 \
  +[](void* to, const void* first, const void* second, const void* third, Int count) {                         \
    for (Int i = 0, n = (count - 1) / Int(sizeof(V) / sizeof(Element<V>)) + 1; i < n; i++) {                   \
      [[maybe_unused]] const V a = static_cast<const V*>(first)[i], b = static_cast<const V*>(second)[i],      \
                               c = static_cast<const V*>(third)[i];                                            \
      static_cast<V*>(to)[i] = (expression);                                                                   \
    }                                                                                                          \
  }

template <class V>
using Element = std::conditional_t<std::is_same_v<V, double>, double, float>;

GW_INLINE Floats fmod(Floats a, Floats b) {
  for (int i = 0; i < lanes; i++) a[i] = std::fmod(a[i], b[i]);
  return a;
}

// Truth is 1 or 0. Arithmetic gives the card's one NaN, and steps that only move a number keep its bits.
Loop float32_loop(Int name) {
#define GW_MOVES(letters, expression) case named(letters): return GW_LOOP(Floats, expression)
#define GW_COMPUTES(letters, expression) GW_MOVES(letters, one_nan(expression))
#define GW_FUNCTION(function) GW_COMPUTES(#function, cuda::function(a))
  switch (name) {
    GW_MOVES("lt", a < b ? splat(1) : Floats{});
    GW_MOVES("le", a <= b ? splat(1) : Floats{});
    GW_MOVES("eq", a == b ? splat(1) : Floats{});
    GW_MOVES("ne", a != b ? splat(1) : Floats{});
    GW_MOVES("where", a != 0 ? b : c);
    GW_MOVES("copysign", cuda::copysign(a, b));
    GW_MOVES("bf16", a == a ? rounded(bf16, a) : a);
    GW_MOVES("f16", a == a ? rounded(f16, a) : a);
    GW_COMPUTES("quiet", a);
    GW_COMPUTES("add", a + b);
    GW_COMPUTES("sub", a - b);
    GW_COMPUTES("mul", a * b);
    GW_COMPUTES("div", a / b);
    GW_COMPUTES("neg", -a);
    GW_COMPUTES("fma", fma(a, b, c));
    GW_COMPUTES("fmod", fmod(a, b));
    GW_COMPUTES("fmax", cuda::fmax(a, b));
    GW_COMPUTES("fmin", cuda::fmin(a, b));
    GW_COMPUTES("pow", cuda::pow(a, b));
    GW_COMPUTES("atan2", cuda::atan2(a, b));
    GW_COMPUTES("hypot", cuda::hypot(a, b));
    GW_COMPUTES("exp_plus", fma(cuda::exp_factors(a).power, cuda::exp_factors(a).rest, b));
    GW_COMPUTES("u_ex2", cuda::unit::ex2(a));
    GW_COMPUTES("u_lg2", cuda::unit::lg2(a));
    GW_COMPUTES("u_sin", cuda::fast_sin(a));
    GW_COMPUTES("u_rcp", cuda::unit::rcp(a));
    GW_COMPUTES("u_rsqrt", cuda::unit::rsqrt(a));
    GW_FUNCTION(abs); GW_FUNCTION(floor); GW_FUNCTION(trunc); GW_FUNCTION(rint); GW_FUNCTION(sqrt); GW_FUNCTION(rsqrt);
    GW_FUNCTION(exp); GW_FUNCTION(exp2); GW_FUNCTION(expm1); GW_FUNCTION(log); GW_FUNCTION(log2); GW_FUNCTION(log1p);
    GW_FUNCTION(sin); GW_FUNCTION(cos); GW_FUNCTION(tan); GW_FUNCTION(asin); GW_FUNCTION(acos); GW_FUNCTION(atan);
    GW_FUNCTION(sinh); GW_FUNCTION(cosh); GW_FUNCTION(tanh); GW_FUNCTION(asinh); GW_FUNCTION(acosh); GW_FUNCTION(atanh);
    GW_FUNCTION(erf); GW_FUNCTION(erfc); GW_FUNCTION(erfinv); GW_FUNCTION(lgamma);
    case named("float"):
      return [](void* to, const void* a, const void*, const void*, Int count) {
        std::copy_n(static_cast<const double*>(a), count, static_cast<float*>(to));
      };
  }
  return nullptr;
}

// Only what IEEE 754 settles. `WIDE_STEPS` in formulas.py lists the same.
Loop float64_loop(Int name) {
#define GW_WIDE(letters, expression) case named(letters): return GW_LOOP(double, expression)
  switch (name) {
    GW_WIDE("lt", a < b); GW_WIDE("le", a <= b); GW_WIDE("eq", a == b); GW_WIDE("ne", a != b);
    GW_WIDE("add", a + b); GW_WIDE("sub", a - b); GW_WIDE("mul", a * b); GW_WIDE("div", a / b);
    GW_WIDE("neg", -a); GW_WIDE("abs", std::fabs(a)); GW_WIDE("sqrt", std::sqrt(a));
    GW_WIDE("floor", std::floor(a)); GW_WIDE("trunc", std::trunc(a)); GW_WIDE("rint", std::rint(a));
    GW_WIDE("fma", std::fma(a, b, c)); GW_WIDE("fmod", std::fmod(a, b));
    GW_WIDE("where", a != 0 ? b : c); GW_WIDE("copysign", std::copysign(a, b));
    GW_WIDE("fmax", a == b ? (std::signbit(a) ? b : a) : a > b || b != b ? a : b);
    GW_WIDE("fmin", a == b ? (std::signbit(a) ? a : b) : a < b || b != b ? a : b);
    case named("double"):
      return [](void* to, const void* a, const void*, const void*, Int count) {
        std::copy_n(static_cast<const float*>(a), count, static_cast<double*>(to));
      };
  }
  return nullptr;
}

// These two pairs keep a NaN's bits, which the processor's own conversions do not.
GW_INLINE Floats widened(Type type, Shorts x) {
  if (type == bf16) return from_bf16(x);
  const Words bits = __builtin_convertvector(x, Words);
  return (bits & 0x7FFF) > 0x7C00 ? Floats((bits & 0x8000) << 16 | exponent_mask | bits << 13) : from_f16(x);
}

GW_INLINE Shorts narrowed(Type type, Floats x) {
  const Words bits = Words(x);
  if (type == bf16) return __builtin_convertvector((x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits) >> 16, Shorts);
  const Words number = __builtin_convertvector(to_f16(x), Words);
  return __builtin_convertvector(x == x ? number : (bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF), Shorts);
}

// A tensor's elements in the order of the loop. The first dimension is the fastest.
struct Walk {
  Int dims;
  const Int *sizes, *strides;

  // Calls `run(offset, done, length)` for each piece of a row among `count` elements from `first` on.
  template <class Run>
  GW_INLINE void rows(Int first, Int count, Run&& run) const {
    if (dims == 1) return run(first * strides[0], 0, count);
    Int place[64], offset = 0;
    for (Int d = 0; d < dims; first /= sizes[d++]) offset += (place[d] = first % sizes[d]) * strides[d];
    for (Int done = 0; done < count;) {
      const Int length = std::min(count - done, sizes[0] - place[0]);
      run(offset, done, length);
      done += length;
      offset -= std::exchange(place[0], 0) * strides[0];
      for (Int d = 1; d < dims; d++) {
        offset += strides[d];
        if (++place[d] < sizes[d]) break;
        offset -= std::exchange(place[d], 0) * strides[d];
      }
    }
  }

  template <class T>
  void gather(const void* tensor, Int first, Int count, void* packed) const {
    rows(first, count, [&](Int offset, Int done, Int length) {
      const T* from = static_cast<const T*>(tensor) + offset;
      T* to = static_cast<T*>(packed) + done;
      if (const Int step = strides[0]; step == 1) std::memcpy(to, from, length * sizeof(T));
      else if (step == 0) std::fill_n(to, length, T(*from));
      else for (Int i = 0; i < length; i++) to[i] = from[i * step];
    });
  }

  template <class T>
  void scatter(void* tensor, Int first, Int count, const void* packed) const {
    rows(first, count, [&](Int offset, Int done, Int length) {
      T* to = static_cast<T*>(tensor) + offset;
      const T* from = static_cast<const T*>(packed) + done;
      if (const Int step = strides[0]; step == 1) std::memcpy(to, from, length * sizeof(T));
      else for (Int i = 0; i < length; i++) to[i * step] = from[i];
    });
  }
};

typedef unsigned char Truths __attribute__((vector_size(lanes)));

void fetch(const Walk& walk, Int type, const void* tensor, Int first, Int count, Slot* slot, Slot* spare) {
  if (type == f32) return walk.gather<u32>(tensor, first, count, slot);
  if (type == f64) return walk.gather<Int>(tensor, first, count, slot);
  Floats* to = reinterpret_cast<Floats*>(slot);
  if (type == boolean) {
    walk.gather<char>(tensor, first, count, spare);
    for (Int i = 0; i * lanes < count; i++) {
      to[i] = __builtin_convertvector(reinterpret_cast<Truths*>(spare)[i], Ints) != 0 ? splat(1) : Floats{};
    }
    return;
  }
  walk.gather<std::uint16_t>(tensor, first, count, spare);
  for (Int i = 0; i * lanes < count; i++) to[i] = widened(Type(type), reinterpret_cast<Shorts*>(spare)[i]);
}

void store(const Walk& walk, Int type, void* tensor, Int first, Int count, const Slot* slot, Slot* spare) {
  if (type == f32) return walk.scatter<u32>(tensor, first, count, slot);
  if (type == f64) return walk.scatter<Int>(tensor, first, count, slot);
  const Floats* from = reinterpret_cast<const Floats*>(slot);
  if (type == boolean) {
    for (Int i = 0; i * lanes < count; i++) {
      reinterpret_cast<Truths*>(spare)[i] = __builtin_convertvector((from[i] != 0) & 1, Truths);
    }
    return walk.scatter<char>(tensor, first, count, spare);
  }
  for (Int i = 0; i * lanes < count; i++) reinterpret_cast<Shorts*>(spare)[i] = narrowed(Type(type), from[i]);
  walk.scatter<std::uint16_t>(tensor, first, count, spare);
}

}  // namespace
}  // namespace gw

using namespace gw;

// `program`: how many slots and steps, then the steps. "number" is numbers[a]. "fetch" and "store" are of tensors[a],
// whose type is b. `layout`: how many elements and dimensions, the sizes, then each tensor's strides.
GW_KERNEL formula(const Int* program, const Int* layout, void* const* tensors, const double* numbers) {
  const Int slot_count = program[0], step_count = program[1], dims = layout[1];
  const Step* steps = reinterpret_cast<const Step*>(program + 2);
  std::vector<Loop> loops(step_count);
  for (Int i = 0; i < step_count; i++) loops[i] = (steps[i].wide ? float64_loop : float32_loop)(steps[i].name);

  in_parallel(layout[0], grain, [&](Int begin, Int end) {
    std::vector<Slot> slots(slot_count + 1);
    for (Int first = begin; first < end; first += at_once) {
      const Int count = std::min(at_once, end - first);
      for (Int i = 0; i < step_count; i++) {
        const auto& [name, wide, to, a, b, c] = steps[i];
        if (loops[i]) {
          loops[i](&slots[to], &slots[a], &slots[b], &slots[c], count);
        } else if (name != named("number")) {
          const Walk walk{dims, layout + 2, layout + 2 + (a + 1) * dims};
          if (name == named("fetch")) fetch(walk, b, tensors[a], first, count, &slots[to], &slots.back());
          else store(walk, b, tensors[a], first, count, &slots[to], &slots.back());
        } else if (first == begin) {
          if (wide) std::fill_n(reinterpret_cast<double*>(&slots[to]), count, numbers[a]);
          else std::fill_n(slots[to].numbers, count, float(numbers[a]));
        }
      }
    }
  });
}
