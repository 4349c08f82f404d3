// Convolutions and dense layers as blocked matrix products (Goto and van de Geijn, 2008), with the
// bias, the residual and the activation applied while each tile is in cache.
//
// A row of the left matrix is one output pixel's input window, gathered a block at a time or
// read in place. Every output is summed in the same order, whatever its position, the batch size
// and the thread count. Only the CPU has this kernel: a GPU uses cuDNN's.
#pragma once

#include "../core/arguments.h"
#include "balancing.h"
#include "sparse.h"
#include "tiles.h"

namespace dnnfl {
namespace {
namespace convolution {

// Consecutive elements of a window.
struct Segment {
  i64 source;  // Relative to the first channel of the group at the window's corner.
  int target, length, y, x;
};

// Whether each output pixel's window is the input pixel with its index.
DNNFL_INLINE bool is_pointwise(const Convolution& job) {
  return job.filter_height * job.filter_width * job.stride_y * job.stride_x == 1 &&
         !job.padding_y && !job.padding_x;
}

// Multiplies the channels [first, first + depth) of `row_count` pixels by their image's scale.
void gather_scaled(const Convolution& job, i64 first_row, int row_count, i64 first, int depth,
                   float* __restrict windows, i64 window_stride) {
  const i64 pixel_count = job.height * job.width, channels = job.channels;
  const float* input = at<const float>(job.input) + first_row * channels + first;
  const float* scale = at<const float>(job.scale) + first_row / pixel_count * channels + first;
  for (i64 row = 0, pixel = first_row % pixel_count; row < row_count; ++row) {
#pragma omp simd
    for (int index = 0; index < depth; ++index) windows[index] = input[index] * scale[index];
    input += channels, windows += window_stride;
    if (++pixel == pixel_count) pixel = 0, scale += channels;
  }
}

// Copies elements [first, first + depth) of the windows of `row_count` pixels from `first_row` on.
void gather_windows(const Convolution& job, i64 group, i64 first_row, int row_count, i64 first,
                    int depth, float* windows, i64 window_stride) {
  const i64 channels = job.channels / job.groups;
  // One segment for each tap of the filter; and merged, for windows that miss the padding.
  Segment taps[kBlockDepth], runs[kBlockDepth];
  int tap_count = 0, run_count = 0;
  for (int target = 0; target < depth;) {
    const i64 tap = (first + target) / channels, channel = (first + target) % channels;
    const int y = tap / job.filter_width * job.dilation_y;
    const int x = tap % job.filter_width * job.dilation_x;
    const int length = smaller(channels - channel, depth - target);
    const Segment segment{(y * job.width + x) * job.channels + channel, target, length, y, x};
    taps[tap_count++] = segment;
    if (run_count && runs[run_count - 1].source + runs[run_count - 1].length == segment.source) {
      runs[run_count - 1].length += length;
    } else {
      runs[run_count++] = segment;
    }
    target += length;
  }
  const float* input = at<const float>(job.input);
  const i64 reach_y = (job.filter_height - 1) * job.dilation_y;
  const i64 reach_x = (job.filter_width - 1) * job.dilation_x;
  i64 out_x = first_row % job.out_width, out_y = first_row / job.out_width % job.out_height;
  i64 image = first_row / job.out_width / job.out_height;
  const i64 step = job.stride_x * job.channels;
  for (int row = 0; row < row_count;) {
    const i64 top = out_y * job.stride_y - job.padding_y;
    const i64 left = out_x * job.stride_x - job.padding_x;
    const i64 corner =
        ((image * job.height + top) * job.width + left) * job.channels + group * channels;
    float* window = windows + row * window_stride;
    int count = 1;
    if (top >= 0 && left >= 0 && top + reach_y < job.height && left + reach_x < job.width) {
      count = smaller(divide_up(job.width - reach_x - left, job.stride_x), row_count - row);
      for (int index = 0; index < run_count; ++index) {
        const Segment run = runs[index];
        const float* source = input + (corner + run.source);
        for (int pixel = 0; pixel < count; ++pixel) {
          copy_floats(window + pixel * window_stride + run.target, source + pixel * step,
                      run.length);
        }
      }
    } else {
      memset(window, 0, depth * sizeof(float));
      for (int index = 0; index < tap_count; ++index) {
        const Segment& tap = taps[index];
        const i64 y = top + tap.y, x = left + tap.x;
        if (y >= 0 && y < job.height && x >= 0 && x < job.width) {
          copy_floats(window + tap.target, input + (corner + tap.source), tap.length);
        }
      }
    }
    row += count;
    if ((out_x += count) == job.out_width) {
      out_x = 0;
      if (++out_y == job.out_height) out_y = 0, ++image;
    }
  }
}

// Prefetches the input of a 1 x 1 filter's next block, a few cache lines at a time.
class InputPrefetcher {
 public:
  // The block starts at this row and channel.
  DNNFL_INLINE InputPrefetcher(const Convolution& job, i64 row, i64 channel, int row_count,
                               int depth)
      : row_bytes_(depth * sizeof(float)), stride_(job.stride_x * job.channels * sizeof(float)) {
    const i64 line = row / job.out_width, y = line % job.out_height * job.stride_y;
    const i64 pixel =
        (line / job.out_height * job.height + y) * job.width + row % job.out_width * job.stride_x;
    address_ = job.input + (pixel * job.channels + channel) * sizeof(float);
    const bool has_one_tap = job.filter_height == 1 && job.filter_width == 1;
    step_lines_ = has_one_tap ? row_count * divide_up(row_bytes_, kCacheLine) : 0;
  }

  // A copy that covers the block in `step_count` calls of `advance`.
  DNNFL_INLINE InputPrefetcher divide(i64 step_count) const {
    InputPrefetcher divided = *this;
    divided.step_lines_ = divide_up(step_lines_, step_count);
    return divided;
  }

  DNNFL_INLINE void advance() {
    for (int line = 0; line < step_lines_; ++line) {
      __builtin_prefetch(at<const char>(address_ + offset_), 0, 2);
      if ((offset_ += kCacheLine) >= row_bytes_) offset_ = 0, address_ += stride_;
    }
  }

 private:
  i64 row_bytes_, stride_, address_, offset_ = 0;
  int step_lines_;
};

// Computes a block of `product` and its activation. With `is_resident`, the weights are in cache.
DNNFL_INLINE void multiply_dense(const Product product, int row_count, i64 column_count,
                                 i64 activation, bool is_resident,
                                 const InputPrefetcher& next_input) {
  const i64 block_columns = kRightBlockElements / product.depth / kBundleFloats * kBundleFloats;
  const i64 total_depth = product.panel_stride / kPanel;
  const int tile_count = divide_up(row_count, kTileRows);
  const int prefetch_depth =
      is_resident && column_count <= block_columns ? 0 : divide_up(product.depth, tile_count);
  InputPrefetcher prefetcher =
      next_input.divide(tile_count * divide_up(column_count, kTileColumns));
  for (i64 block = 0; block < column_count; block += block_columns) {
    const i64 block_end = smaller(block + block_columns, column_count);
    // From a panel of this block to the corresponding panel of the next one.
    const i64 next = block_end < column_count ? block_columns * total_depth
                                              : product.depth * kPanel - block * total_depth;
    for (int index = 0; index < tile_count; ++index) {
      const int row = index * kTileRows, rows = smaller(kTileRows, row_count - row);
      for (i64 column = block; column < block_end; column += kTileColumns) {
        const Product tile = product.slice(row, column);
        for (int part = 0; part < kTileColumns; part += kPanel) {
          const i64 ahead = next + part * total_depth + index * prefetch_depth * kPanel;
          prefetch(reinterpret_cast<i64>(tile.right) + ahead * i64{sizeof(float)},
                   prefetch_depth * sizeof(PanelRow));
#pragma GCC unroll 12
          for (int line = 0; line < kTileRows; ++line) {
            const i64 bytes = (line * tile.output_stride + part) * sizeof(float);
            prefetch(reinterpret_cast<i64>(tile.output) + bytes, 1);
            if (tile.addend) prefetch(reinterpret_cast<i64>(tile.addend) + bytes, 1);
          }
        }
        prefetcher.advance();
        multiply_tile(tile, rows, smaller(kTileColumns, block_end - column));
      }
      if (!product.relu) {
        apply_activation(activation, product.slice(row, block).output, block_end - block, rows,
                         product.output_stride);
      }
    }
  }
}

// Computes some rows of one group's output channels [first_column, first_column + column_count).
void multiply_block(const Convolution& job, i64 group, i64 first_row, int row_count,
                    i64 first_column, i64 column_count) {
  const i64 group_channels = job.channels / job.groups,
            group_columns = job.out_channels / job.groups;
  const i64 total_rows = job.images * job.out_height * job.out_width;
  const i64 total_depth = group_channels * job.filter_height * job.filter_width;
  const i64 padded_column = group * divide_up(group_columns, kPanel) * kPanel + first_column;
  const i64 offset = first_row * job.out_channels + group * group_columns + first_column;
  const i64 step = divide_up(divide_up(total_depth, divide_up(total_depth, kBlockDepth)), 16) * 16;
  alignas(kCacheLine) float windows[kBlockRows * kBlockDepth];
  for (i64 first = 0; first < total_depth; first += step) {
    const int depth = smaller(step, total_depth - first);
    // Later blocks of the depth add to the output, and the last one applies the activation.
    const bool is_last = first + depth == total_depth;
    const i64 activation = is_last ? job.activation : i64{kIdentity};
    const i64 addend = first ? job.output : job.residual;
    Product product{windows,
                    step,
                    at<const float>(job.weights) + padded_column * total_depth + first * kPanel,
                    total_depth * kPanel,
                    depth,
                    job.bias && !first ? at<const float>(job.bias) + padded_column : nullptr,
                    addend ? at<const float>(addend) + offset : nullptr,
                    at<float>(job.output) + offset,
                    job.out_channels,
                    activation == kRelu};
    if (job.scale) {
      gather_scaled(job, first_row, row_count, first, depth, windows, step);
    } else if (is_pointwise(job)) {
      product.left =
          at<const float>(job.input) + first_row * job.channels + group * group_channels + first;
      product.left_stride = job.channels;
    } else {
      gather_windows(job, group, first_row, row_count, first, depth, windows, step);
    }
    // The next block is further in the depth, else in the rows, else in the next group.
    i64 next_row = first_row, next_channel = group * group_channels + first + depth;
    if (is_last && first_row + row_count < total_rows) {
      next_row += row_count, next_channel = group * group_channels;
    } else if (is_last) {
      next_row = 0;
    }
    const InputPrefetcher next_input(job, next_row, next_channel, row_count, depth);
    i64 done_count = 0;
    if (job.may_skip_zeros && sparse::is_faster(product, row_count, column_count)) {
      done_count = column_count / sparse::kColumns * sparse::kColumns;
      const i64 step_count =
          row_count * divide_up(depth, sparse::kSliceDepth) * done_count / sparse::kColumns;
      sparse::multiply_rows(
          product, row_count, done_count,
          [prefetcher = next_input.divide(step_count)]() mutable { prefetcher.advance(); });
      if (!product.relu) {
        apply_activation(activation, product.output, done_count, row_count, job.out_channels);
      }
      if (done_count == column_count) continue;
    }
    multiply_dense(product.slice(0, done_count), row_count, column_count - done_count, activation,
                   first_row && depth == total_depth, next_input);
  }
}

void convolve(const Convolution& job, int threads) {
  const i64 rows = job.images * job.out_height * job.out_width;
  if (!rows) return;
  const i64 row_tiles = divide_up(rows, kTileRows), columns = job.out_channels / job.groups;
  const i64 column_tiles = divide_up(columns, kTileColumns);
  // With too few rows to amortize reading the weights, the threads divide the columns too.
  const i64 parts = smaller(divide_up(threads * kBlockRows / 2, job.groups * rows),
                            smaller(threads, column_tiles));
  const i64 work = rows * columns * job.channels * job.filter_height * job.filter_width / 16;
  run_balanced(parts * job.groups * row_tiles, work, threads, [&](TaskQueue queue) {
    for (TaskRange tasks = {}; queue.refill(tasks, kBlockRows / kTileRows);) {
      const i64 begin = tasks.begin;
      const i64 tile = begin % row_tiles, group = begin / row_tiles % job.groups;
      const i64 part = begin / row_tiles / job.groups;
      const i64 count = smaller(tasks.size(), row_tiles - tile);
      const i64 first_column = column_tiles * part / parts * kTileColumns;
      const i64 last_column = smaller(column_tiles * (part + 1) / parts * kTileColumns, columns);
      multiply_block(job, group, tile * kTileRows,
                     smaller(count * kTileRows, rows - tile * kTileRows), first_column,
                     last_column - first_column);
      tasks.begin += count;
    }
  });
}

}  // namespace convolution
}  // namespace
}  // namespace dnnfl
