// Convolutions with few channels per group, such as a network's first layer. Gathering their
// windows would take as long as multiplying them, so a band of input lines is copied once, with its
// padding, and the windows are read from that copy through a table of offsets.
#pragma once

#include <memory>

#include "../core/arguments.h"
#include "balancing.h"
#include "tiles.h"

namespace dnnfl {
namespace {
namespace direct_convolution {

// A band has about this many output pixels.
constexpr int kBandPixels = 192;

DNNFL_INLINE void add_rows(const float* __restrict rows, i64 row_count, i64 size,
                           float* __restrict sums) {
  for (; row_count > 0; --row_count, rows += size) {
#pragma omp simd
    for (i64 index = 0; index < size; ++index) sums[index] += rows[index];
  }
}

// The buffers of one thread.
class BandMultiplier {
 public:
  DNNFL_INLINE BandMultiplier(const Direct& job, i64 band_height)
      : layer_(job.layer),
        is_planar_(job.is_planar),
        channels_(layer_.channels / layer_.groups),
        depth_(layer_.filter_height * layer_.filter_width * channels_),
        pixel_stride_(is_planar_ ? 1 : channels_),
        line_stride_((layer_.width + 2 * layer_.padding_x) * pixel_stride_),
        plane_stride_(count_input_lines(band_height) * line_stride_),
        band_(new float[plane_stride_ * (is_planar_ ? channels_ : 1)]()),
        offsets_(new i64[depth_ + band_height * layer_.out_width]) {
    i64* offset = offsets_.get();
    for (i64 y = 0; y < layer_.filter_height; ++y) {
      for (i64 x = 0; x < layer_.filter_width; ++x) {
        const i64 tap = locate_pixel(y * layer_.dilation_y, x * layer_.dilation_x);
        for (i64 channel = 0; channel < channels_; ++channel) {
          *offset++ = tap + channel * (is_planar_ ? plane_stride_ : 1);
        }
      }
    }
    for (i64 y = 0; y < band_height; ++y) {
      for (i64 x = 0; x < layer_.out_width; ++x) {
        *offset++ = locate_pixel(y * layer_.stride_y, x * layer_.stride_x);
      }
    }
  }

  // Computes `line_count` output lines of one image, from `first_y` on. Unless it is null, their
  // sums over pixels are added to `sums`.
  void run(i64 image, i64 first_y, i64 line_count, float* sums) {
    const Convolution layer = layer_;
    const i64 columns = layer.out_channels / layer.groups, row_count = line_count * layer.out_width;
    const i64 first_output =
        (image * layer.out_height + first_y) * layer.out_width * layer.out_channels;
    float* output = at<float>(layer.output) + first_output;
    for (i64 group = 0; group < layer.groups; ++group) {
      copy_lines(image, group, first_y * layer.stride_y - layer.padding_y,
                 count_input_lines(line_count));
      const i64 padded_column = group * divide_up(columns, kPanel) * kPanel;
      const float* residual = at<const float>(layer.residual);
      const Product product{band_.get(),
                            0,
                            at<const float>(layer.weights) + padded_column * depth_,
                            depth_ * kPanel,
                            depth_,
                            layer.bias ? at<const float>(layer.bias) + padded_column : nullptr,
                            residual ? residual + first_output + group * columns : nullptr,
                            output + group * columns,
                            layer.out_channels,
                            layer.activation == kRelu};
      for (i64 row = 0; row < row_count; row += kTileRows) {
        const OffsetTable table{offsets_.get() + depth_ + row, offsets_.get()};
        for (i64 column = 0; column < columns; column += kTileColumns) {
          const Product tile = product.slice(row, column);
          // The stores of a later tile, which a hardware prefetcher misses when there are groups.
#pragma GCC unroll 12
          for (int line = kTileRows; line < 2 * kTileRows; ++line) {
            prefetch(reinterpret_cast<i64>(tile.output) + line * tile.output_stride * sizeof(float),
                     kTileColumns * sizeof(float));
          }
          multiply_tile(tile, smaller(kTileRows, row_count - row),
                        smaller(kTileColumns, columns - column), table);
        }
      }
    }
    if (layer.activation != kRelu) {
      apply_activation(layer.activation, output, row_count * layer.out_channels);
    }
    if (sums) add_rows(output, row_count, layer.out_channels, sums);
  }

 private:
  DNNFL_INLINE i64 count_input_lines(i64 line_count) const {
    return (line_count - 1) * layer_.stride_y + (layer_.filter_height - 1) * layer_.dilation_y + 1;
  }

  DNNFL_INLINE i64 locate_pixel(i64 y, i64 x) const { return y * line_stride_ + x * pixel_stride_; }

  DNNFL_INLINE void copy_lines(i64 image, i64 group, i64 first_y, i64 line_count) {
    const i64 height = layer_.height, width = layer_.width, all_channels = layer_.channels;
    const i64 channels = channels_;
    const float* input = at<const float>(layer_.input) + image * all_channels * height * width;
    for (i64 plane = 0; plane < (is_planar_ ? channels : 1); ++plane) {
      for (i64 line = 0, y = first_y; line < line_count; ++line, ++y) {
        float* to = band_.get() + plane * plane_stride_ + locate_pixel(line, layer_.padding_x);
        if (y < 0 || y >= height) {
          memset(to, 0, width * pixel_stride_ * sizeof(float));
        } else if (is_planar_) {
          copy_floats(to, input + ((group * channels + plane) * height + y) * width, width);
        } else if (channels == all_channels) {
          copy_floats(to, input + y * width * channels, width * channels);
        } else {
          const float* from = input + y * width * all_channels + group * channels;
          for (i64 x = 0; x < width; ++x, to += channels, from += all_channels) {
            copy_floats(to, from, channels);
            prefetch<2>(reinterpret_cast<i64>(from + channels), channels * sizeof(float));
          }
        }
      }
    }
  }

  const Convolution& layer_;
  const bool is_planar_;
  const i64 channels_, depth_, pixel_stride_, line_stride_, plane_stride_;
  const std::unique_ptr<float[]> band_;
  // Of each term from its window's corner, then of each window's corner.
  const std::unique_ptr<i64[]> offsets_;
};

void convolve_directly(const Direct& job, int threads) {
  const Convolution& layer = job.layer;
  const i64 height = layer.out_height;
  const i64 band_count = divide_up(height, divide_up(kBandPixels, layer.out_width));
  const i64 band_height = divide_up(height, band_count), task_count = layer.images * band_count;
  const i64 element_count = layer.images * height * layer.out_width * layer.out_channels;
  // Sums by band make the means independent of how the threads divide the bands.
  const i64 channels = layer.out_channels;
  const std::unique_ptr<float[]> sums(job.means ? new float[task_count * channels]() : nullptr);
  run_balanced(task_count, element_count, threads, [&](TaskQueue queue) {
    BandMultiplier multiplier(job, band_height);
    for (TaskRange tasks = {}; queue.refill(tasks, 1);) {
      const i64 task = tasks.begin++, y = task % band_count * band_height;
      multiplier.run(task / band_count, y, smaller(band_height, height - y),
                     sums ? &sums[task * channels] : nullptr);
    }
  });
  for (i64 image = 0; sums && image < layer.images; ++image) {
    float* means = at<float>(job.means) + image * channels;
    memset(means, 0, channels * sizeof(float));
    add_rows(&sums[image * band_count * channels], band_count, channels, means);
    for (i64 index = 0; index < channels; ++index) means[index] /= height * layer.out_width;
  }
}

}  // namespace direct_convolution
}  // namespace
}  // namespace dnnfl
