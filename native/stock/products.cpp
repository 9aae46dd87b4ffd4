// Products without tensor cores, and what a library does to a product's sums before it stores them.
#include "stock/floats.h"

namespace gw {
namespace {

constexpr Int tile_rows = 6, tile_columns = 2 * lanes, stretch = 256, piece_rows = 96 * tile_rows;

// Strides, in elements, of a batch of matrices.
struct Steps {
  Int matrix, line, depth;
};

template <int rows>
void advance(const float* a, Steps along, const Floats* b, Int depth, float* sums, Int stride, Int columns) {
  const Int left = std::min<Int>(columns, lanes), right = columns - left;
  Floats c[rows][2];
  GW_UNROLL
  for (int row = 0; row < rows; row++) {
    c[row][0] = read(f32, sums, row * stride, left);
    c[row][1] = right ? read(f32, sums, row * stride + lanes, right) : Floats{};
  }
  for (Int k = 0; k < depth; k++) {
    GW_UNROLL
    for (int row = 0; row < rows; row++) {
      const Floats x = splat(a[row * along.line + k * along.depth]);
      c[row][0] = fma(x, b[2 * k], c[row][0]);
      c[row][1] = fma(x, b[2 * k + 1], c[row][1]);
    }
  }
  GW_UNROLL
  for (int row = 0; row < rows; row++) {
    write(f32, sums, row * stride, c[row][0], left);
    if (right) write(f32, sums, row * stride + lanes, c[row][1], right);
  }
}

// As `ENDINGS` in orders.py numbers them.
enum Ending : Int { sum_fused, addend_fused, unfused, after_rounding };

}  // namespace

// sums (batch, m, n) goes on along a (batch, m, k) and bt (batch, n, k), one fused multiply-add at a time.
GW_KERNEL fused_chain(const float* a, const Steps* of_a, const float* bt, const Steps* of_b, float* sums, Int batch,
                      Int m, Int n, Int k) {
  const Int down = (m + piece_rows - 1) / piece_rows, across = (n + tile_columns - 1) / tile_columns;
  const Int grain = (1 << 21) / (std::min(m, piece_rows) * tile_columns * k + 64);
  in_parallel(batch * down * across, grain, [&](Int begin, Int end) {
    Floats panel[2 * stretch];
    for (Int piece = begin; piece < end; piece++) {
      const Int matrix = piece / across / down, top = piece / across % down * piece_rows;
      const Int left = piece % across * tile_columns, columns = std::min(tile_columns, n - left);
      const Int bottom = std::min(m, top + piece_rows);
      for (Int first = 0; first < k; first += stretch) {
        const Int depth = std::min(stretch, k - first);
        const float* const y = bt + matrix * of_b->matrix + left * of_b->line + first * of_b->depth;
        if (columns < tile_columns) std::fill_n(panel, 2 * depth, Floats{});
        float* const packed = reinterpret_cast<float*>(panel);
        for (Int i = 0; i < depth; i++) {
          for (Int j = 0; j < columns; j++) packed[i * tile_columns + j] = y[j * of_b->line + i * of_b->depth];
        }
        for (Int row = top; row < bottom;) {
          const bool whole = bottom - row >= tile_rows;
          (whole ? advance<tile_rows> : advance<1>)(a + matrix * of_a->matrix + row * of_a->line + first * of_a->depth,
                                                    *of_a, panel, depth, sums + (matrix * m + row) * n + left, n,
                                                    columns);
          row += whole ? tile_rows : 1;
        }
      }
    }
  });
}

// out = alpha * sums + beta * addend. The addend may be null, and its rows lie `addend_stride` apart.
GW_KERNEL end_product(Type type, void* out, const float* sums, Int rows, Int n, const void* addend, Int addend_stride,
                      double alpha, double beta, Ending ending) {
  in_parallel(rows, (1 << 16) / n, [&](Int begin, Int end) {
    const Floats p = splat(float(alpha)), q = splat(float(beta));
    for (Int row = begin; row < end; row++) {
      for (Int i = 0; i < n; i += lanes) {
        const Floats sum = read(f32, sums, row * n + i, n - i);
        Floats y = p * sum;
        if (addend) {
          const Floats c = read(type, addend, row * addend_stride + i, n - i);
          y = ending == sum_fused      ? fma(p, sum, q * c)
              : ending == addend_fused ? fma(q, c, y)
                                       : (ending == unfused ? y : rounded(type, y)) + q * c;
        }
        write(type, out, row * n + i, y, n - i);
      }
    }
  });
}

}  // namespace gw
