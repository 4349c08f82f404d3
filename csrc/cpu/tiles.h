// The register tile of a matrix product, from which the CPU's layers are built.
#pragma once

#include "activations.h"
#include "loops.h"

namespace dnnfl {
namespace {

// The right matrix comes in panels of this many columns: panels x depth x kPanel.
constexpr int kPanel = 16;
// A tile of sums fills most of the vector registers.
constexpr int kTileRows = kWidth == 16 ? 12 : 6;
constexpr int kTileColumns = kWidth == 16 ? 2 * kPanel : kPanel;
constexpr int kTileVectors = kTileColumns / kWidth;

// A block of the left matrix and a block of the right one share the second-level cache.
constexpr int kBlockRows = 96, kBlockDepth = 384, kRightBlockElements = 24 << 10;

struct alignas(kCacheLine) PanelRow {
  float values[kPanel];
};

DNNFL_INLINE void copy_floats(float* __restrict to, const float* __restrict from, int length) {
  if (length < kWidth) {
    for (int index = 0; index < kWidth - 1; ++index) {
      if (index < length) to[index] = from[index];
    }
    return;
  }
  for (int index = 0; index + kWidth < length; index += kWidth) {
    store(to + index, load(from + index));
    asm("" ::: "memory");  // Keeps the compiler from making this loop a call of memcpy.
  }
  store(to + length - kWidth, load(from + length - kWidth));
}

// output = bias + left * right + addend, with a ReLU if `relu`.
struct Product {
  const float* left;
  i64 left_stride;
  const float* right;
  i64 panel_stride;
  i64 depth;
  const float* bias;    // Padded to whole panels, or null.
  const float* addend;  // Laid out like the output, or null.
  float* output;
  i64 output_stride;
  bool relu;

  // The part from this row and column on; `column` starts a panel.
  DNNFL_INLINE Product slice(i64 row, i64 column) const {
    Product part = *this;
    part.left += row * left_stride;
    part.right += column * (panel_stride / kPanel);
    part.output += row * output_stride + column;
    if (bias) part.bias += column;
    if (addend) part.addend += row * output_stride + column;
    return part;
  }
};

// Where a tile's elements are in `Product::left`: in rows, `left_stride` apart.
struct StridedRows {
  DNNFL_INLINE i64 locate_row(const Product& product, i64 row) const {
    return row * product.left_stride;
  }
  DNNFL_INLINE i64 locate_term(i64 index) const { return index; }
};

// Or anywhere, at the sum of a row's offset and a term's.
struct OffsetTable {
  const i64 *rows, *terms;

  DNNFL_INLINE i64 locate_row(const Product&, i64 row) const { return rows[row]; }
  DNNFL_INLINE i64 locate_term(i64 index) const { return terms[index]; }
};

// Writes kRows rows of kVectors vectors. Rows from `row_count` on repeat the one before them.
template <int kRows, int kVectors, class Layout = StridedRows>
DNNFL_INLINE void multiply_registers(const Product& product, int row_count, Layout layout = {}) {
  Floats sums[kRows][kVectors];
  const float* rows[kRows];
  const auto for_each_sum = [&](auto function) __attribute__((always_inline)) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        function(sums[row][vector], row, vector * kWidth);
      }
    }
  };
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    rows[row] = product.left + layout.locate_row(product, smaller(row, row_count - 1));
  }
  if (const float* bias = product.bias) {
    for_each_sum([=](Floats& sum, int, int column) { sum = load(bias + column); });
  } else {
    for_each_sum([](Floats& sum, int, int) { sum = Floats{}; });
  }
  const float* right = product.right;
  const i64 depth = product.depth, panel_stride = product.panel_stride;
#pragma GCC unroll 4
  for (i64 index = 0; index < depth; ++index, right += kPanel) {
    const i64 term = layout.locate_term(index);
    Floats factors[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      const int column = vector * kWidth;
      factors[vector] = load(right + column / kPanel * panel_stride + column % kPanel);
    }
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const Floats value = broadcast(rows[row][term]);
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        accumulate_product(sums[row][vector], value, factors[vector]);
      }
    }
  }
  const i64 stride = product.output_stride;
  if (const float* addend = product.addend) {
    for_each_sum(
        [=](Floats& sum, int row, int column) { sum += load(addend + row * stride + column); });
  }
  if (product.relu) for_each_sum([](Floats& sum, int, int) { sum = clamp_below(sum, 0); });
  float* output = product.output;
  for_each_sum(
      [=](Floats& sum, int row, int column) { store(output + row * stride + column, sum); });
}

// For a tile at the edge of the output, through a buffer.
template <class Layout>
__attribute__((noinline)) void multiply_partial_tile(Product product, int row_count,
                                                     int column_count, Layout layout) {
  alignas(kCacheLine) float buffer[kTileRows][kTileColumns] = {};
  float* output = product.output;
  const i64 stride = product.output_stride;
  for (int row = 0; product.addend && row < row_count; ++row) {
    copy_floats(buffer[row], product.addend + row * stride, column_count);
  }
  product.addend = product.addend ? buffer[0] : nullptr;
  product.output = buffer[0], product.output_stride = kTileColumns;
  if (2 * column_count <= kTileColumns) {
    multiply_registers<kTileRows, kTileVectors / 2>(product, row_count, layout);
  } else {
    multiply_registers<kTileRows, kTileVectors>(product, row_count, layout);
  }
  for (int row = 0; row < row_count; ++row) {
    copy_floats(output + row * stride, buffer[row], column_count);
  }
}

// Writes at most kTileRows x kTileColumns outputs.
template <class Layout = StridedRows>
DNNFL_INLINE void multiply_tile(const Product& product, int row_count, int column_count,
                                Layout layout = {}) {
  if (row_count == kTileRows && column_count == kTileColumns) {
    multiply_registers<kTileRows, kTileVectors>(product, kTileRows, layout);
  } else if (row_count == kTileRows && 2 * column_count == kTileColumns) {
    multiply_registers<kTileRows, kTileVectors / 2>(product, kTileRows, layout);
  } else {
    multiply_partial_tile(product, row_count, column_count, layout);
  }
}

}  // namespace
}  // namespace dnnfl
