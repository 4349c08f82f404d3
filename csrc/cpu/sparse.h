// A matrix product that skips the zeros of its left matrix, which in a trained network are over
// half of a ReLU's outputs and of their gradients. The other terms are added in the order of
// tiles.h, so with finite weights both give the same result.
#pragma once

#include "tiles.h"

namespace dnnfl {
namespace {
namespace sparse {

// One row's sums, in as many vectors as hide the latency of their additions.
constexpr int kVectors = 8, kColumns = kVectors * kWidth;
// A slice of the right matrix, this deep and kColumns wide, stays in the first-level cache.
constexpr int kSliceDepth = 64;
// The compression is written for AVX2 only.
constexpr bool kIsAvailable = kWidth == 8;

// For each mask of 8 lanes, the indices of its set bits, a byte each.
struct LaneTable {
  u64 indices[256] = {};

  constexpr LaneTable() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 7; lane >= 0; --lane) {
        if (mask >> lane & 1) indices[mask] = indices[mask] << 8 | lane;
      }
    }
  }
};
constexpr LaneTable kLaneTable;

// Appends the non-zero lanes of the vector at `from` to `values`, and `index` plus their lanes,
// times kPanel, to `offsets`. Returns their number, but writes a whole vector to both.
DNNFL_INLINE int compress_vector([[maybe_unused]] const float* from, [[maybe_unused]] int index,
                                 [[maybe_unused]] float* values, [[maybe_unused]] u16* offsets) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Floats vector = load(from);
  const int mask = _mm256_movemask_ps(_mm256_cmp_ps(vector, Floats{}, _CMP_NEQ_UQ));
  const __m128i lanes = _mm_cvtsi64_si128(kLaneTable.indices[mask]);
  store(values, _mm256_permutevar8x32_ps(vector, _mm256_cvtepu8_epi32(lanes)));
  const __m128i indices = _mm_add_epi16(_mm_cvtepu8_epi16(lanes), _mm_set1_epi16(index));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(offsets),
                   _mm_mullo_epi16(indices, _mm_set1_epi16(kPanel)));
  return __builtin_popcount(mask);
#else
  return 0;
#endif
}

// Whether `multiply_rows` takes this product, and by a sample of its rows beats the dense one.
DNNFL_INLINE bool is_faster(const Product& product, int row_count, i64 column_count) {
  if (!kIsAvailable || product.depth % kWidth || column_count < kColumns ||
      row_count < kBlockRows / 4) {
    return false;
  }
  // The compression is amortized over the columns.
  const float max_density = 0.65f - 10.0f / column_count;
  int count = 0, sample_count = 0;
  for (int row = row_count / 8; row < row_count; row += row_count / 4 + 1, ++sample_count) {
    const float* values = product.left + row * product.left_stride;
#pragma omp simd reduction(+ : count)
    for (i64 index = 0; index < product.depth; ++index) count += values[index] != 0;
  }
  return count < max_density * sample_count * product.depth;
}

// Computes a block of `product` whose columns are a multiple of kColumns. It calls `on_row` for
// each row of each slice.
template <class Callback>
__attribute__((noinline)) void multiply_rows(const Product product, int row_count, i64 column_count,
                                             Callback on_row) {
  const int slice_count = divide_up(product.depth, kSliceDepth);
  const int slice_depth = divide_up(product.depth / kWidth, slice_count) * kWidth;
  // The non-zero elements by slice, then by row, and the index at which each row ends.
  float values[kBlockRows * kBlockDepth + kWidth];
  u16 offsets[kBlockRows * kBlockDepth + kWidth];
  int ends[kBlockRows * kBlockDepth / kSliceDepth];
  for (int slice = 0, count = 0; slice < slice_count; ++slice) {
    const int last = smaller((slice + 1) * slice_depth, product.depth);
    for (int row = 0; row < row_count; ++row) {
      const float* left = product.left + row * product.left_stride;
      for (int index = slice * slice_depth; index < last; index += kWidth) {
        count += compress_vector(left + index, index, values + count, offsets + count);
      }
      ends[slice * row_count + row] = count;
    }
  }
  constexpr int kPanels = kColumns / kPanel, kPanelVectors = kPanel / kWidth;
  const int prefetch_bytes = divide_up(slice_depth, row_count) * sizeof(PanelRow);
  alignas(kCacheLine) float partial_sums[kBlockRows][kColumns];
  for (i64 column = 0; column < column_count; column += kColumns) {
    const float* panels[kPanels];
    for (int panel = 0; panel < kPanels; ++panel) {
      panels[panel] = product.right + (column / kPanel + panel) * product.panel_stride;
    }
    for (i64 slice = 0, entry = 0; slice < slice_count; ++slice) {
      const bool is_last = slice + 1 == slice_count;
      // From this block's panels to the next slice of the right matrix.
      const i64 next = !is_last ? (slice + 1) * slice_depth * kPanel
                       : column + kColumns < column_count
                           ? kPanels * product.panel_stride
                           : product.depth * kPanel - column / kPanel * product.panel_stride;
      for (int row = 0; row < row_count; ++row) {
        float* output = product.output + row * product.output_stride + column;
        const float* addend =
            product.addend ? product.addend + row * product.output_stride + column : nullptr;
        on_row();
        for (int bytes = row * prefetch_bytes; bytes < (row + 1) * prefetch_bytes;
             bytes += kCacheLine) {
#pragma GCC unroll 8
          for (const float* panel : panels) {
            prefetch<2>(reinterpret_cast<i64>(panel) + next * sizeof(float) + bytes, 1);
          }
        }
        if (is_last) {
          const i64 ahead = 3 * product.output_stride * sizeof(float);
          prefetch(reinterpret_cast<i64>(output) + ahead, sizeof partial_sums[0]);
          if (addend) prefetch(reinterpret_cast<i64>(addend) + ahead, sizeof partial_sums[0]);
        }
        const float* start = slice          ? partial_sums[row]
                             : product.bias ? product.bias + column
                                            : nullptr;
        Floats sums[kVectors];
#pragma GCC unroll 16
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[vector] = start ? load(start + vector * kWidth) : Floats{};
        }
        for (const i64 end = ends[slice * row_count + row]; entry < end; ++entry) {
          const Floats value = broadcast(values[entry]);
          const i64 offset = offsets[entry];
#pragma GCC unroll 16
          for (int vector = 0; vector < kVectors; ++vector) {
            const float* right = panels[vector / kPanelVectors] + vector % kPanelVectors * kWidth;
            accumulate_product(sums[vector], value, load(right + offset));
          }
        }
        if (is_last && addend) {
#pragma GCC unroll 16
          for (int vector = 0; vector < kVectors; ++vector) {
            sums[vector] += load(addend + vector * kWidth);
          }
        }
        if (is_last && product.relu) {
#pragma GCC unroll 16
          for (Floats& sum : sums) sum = clamp_below(sum, 0);
        }
        float* target = is_last ? output : partial_sums[row];
#pragma GCC unroll 16
        for (int vector = 0; vector < kVectors; ++vector) {
          store(target + vector * kWidth, sums[vector]);
        }
      }
    }
  }
}

}  // namespace sparse
}  // namespace
}  // namespace dnnfl
