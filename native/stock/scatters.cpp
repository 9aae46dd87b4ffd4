// Adds rows to the rows of a table that their indices name, in the order of each of the card's kernels.
#include "stock/floats.h"

namespace gw {
namespace {

// As `Way` in scatters.py numbers them.
enum Way : Int { one_by_one, sum_first, across_a_warp, by_chunks, by_tens, by_tens_averaged };

constexpr Int warp = 32;

// What goes to one row of the table: the rows `from[0..count]`, which rise.
struct Run {
  Type type;
  const void* rows;
  const Int* from;
  Int count, width, at, present;

  Floats operator[](Int i) const { return read(type, rows, at + from[i] * width, present); }

  Floats added(Floats sum, Int begin, Int end) const {
    for (Int i = begin; i < end; i++) sum += (*this)[i];
    return sum;
  }
};

Floats warp_sum(const Run& run) {
  const Int whole = run.count / warp * warp;
  if (!whole) return run.added(Floats{}, 0, run.count);
  Floats sums[warp] = {};
  for (Int i = 0; i < whole; i++) sums[i % warp] += run[i];
  for (Int half = warp / 2; half; half /= 2) {
    for (Int i = 0; i < half; i++) sums[i] += sums[i + half];
  }
  return run.added(sums[0], whole, run.count);
}

Floats gathered(Way way, const Run& run, Floats x) {
  if (way == sum_first) return x + run.added(Floats{}, 0, run.count);
  if (way == across_a_warp) return x + warp_sum(run);
  if (way == one_by_one) {
    for (Int i = 0; i < run.count; i++) x = rounded(run.type, x + run[i]);
  } else if (way == by_chunks) {
    for (Int i = 0, end; i < run.count; i = end) {
      for (end = i + 1; end < run.count && run.from[end] / warp == run.from[i] / warp;) end++;
      x = rounded(run.type, x + rounded(run.type, run.added(run[i], i + 1, end)));
    }
  } else {
    const Floats scale = splat(way == by_tens ? 1 : float(1.0 / run.count));
    for (Int first = 0; first < run.count; first += 10) {
      Floats part = {};
      for (Int i = first; i < std::min(first + 10, run.count); i++) part = fma(run[i], scale, part);
      x += part;
    }
  }
  return x;
}

}  // namespace

// table (outer, height, width) takes rows (outer, count, width). Run r is from[ends[r - 1]..ends[r]], and goes
// to the row targets[r].
GW_KERNEL add_rows(Type type, void* table, const void* rows, Int outer, Int height, Int count, Int width,
                   const Int* targets, const Int* ends, Int runs, const Int* from, Way way) {
  in_parallel(outer * runs, (1 << 16) * runs / (count * (width + 16)), [&](Int begin, Int end) {
    for (Int task = begin; task < end; task++) {
      const Int z = task / runs, r = task % runs, first = r ? ends[r - 1] : 0;
      for (Int i = 0; i < width; i += lanes) {
        const Run run = {type, rows, from + first, ends[r] - first, width, z * count * width + i, width - i};
        const Int at = (z * height + targets[r]) * width + i;
        write(type, table, at, gathered(way, run, read(type, table, at, width - i)), width - i);
      }
    }
  });
}

}  // namespace gw
