// Depthwise convolution with a square filter of side 3, 5 or 7 and a stride of 1 or 2.
//
// The input lines of one panel of channels pass through a zero-padded ring buffer. In an inverted
// residual block they are computed on the way, so the expanded tensor, which is the block's
// largest, is never written to memory.
#pragma once

#include <memory>

#include "../core/arguments.h"
#include "balancing.h"
#include "tiles.h"

namespace dnnfl {
namespace {
namespace depthwise_convolution {

// Adjacent output pixels that share their loads. It divides the usual sides, 7 to 112.
constexpr int kRunPixels = 7;

// One panel of a pixel's channels.
using Pixel = PanelRow;

// How far past its end a line may be written.
constexpr int kOverrunPixels = 3;
// An output with more lines is computed in bands.
constexpr int kMaxSmallHeight = 16, kBandHeight = 4;
// A thread takes this many panels of a smaller one at a time.
constexpr int kSmallTaskCount = 4;

// The floats of `count` pixels, rounded up to what an activation takes at a time.
DNNFL_INLINE i64 round_to_bundles(i64 count) {
  return divide_up(count * kPanel, kBundleFloats) * kBundleFloats;
}

DNNFL_INLINE void copy_pixels(float* __restrict to, i64 to_stride, const float* __restrict from,
                              i64 from_stride, i64 count, int width) {
  if (width < kPanel) {
    for (; count > 0; --count, to += to_stride, from += from_stride) copy_floats(to, from, width);
    return;
  }
  for (; count > 0; --count, to += to_stride, from += from_stride) {
    for (int lane = 0; lane < kPanel; lane += kWidth) store(to + lane, load(from + lane));
  }
}

DNNFL_INLINE Pixel sum_pixels(const Pixel* pixels, i64 count) {
  Floats totals[kPanel / kWidth] = {};
  for (i64 x = 0; x < count; ++x) {
    for (int lane = 0; lane < kPanel; lane += kWidth) {
      totals[lane / kWidth] += load(pixels[x].values + lane);
    }
  }
  Pixel sum;
  memcpy(sum.values, totals, sizeof totals);
  return sum;
}

// Computes kRows pixels of the pointwise layer, of which `count` exist, and returns kRows.
template <int kRows>
DNNFL_INLINE int expand_pixels(const Product& product, int count, int width) {
  if (width <= kWidth) {
    multiply_registers<kRows, 1>(product, count);
  } else {
    multiply_registers<kRows, kPanel / kWidth>(product, count);
  }
  return kRows;
}

// Writes `width` channels from `channel` on of the line that starts at `first_pixel`, counted over
// all images. It may overwrite up to kOverrunPixels after the line with zeros.
__attribute__((noinline)) void read_line(const Depthwise& job, i64 first_pixel, i64 channel,
                                         int width, Pixel* line) {
  const i64 count = job.layer.width, depth = job.expansion_depth;
  const float* input = at<const float>(job.layer.input);
  if (!job.expansion_weights) {
    const i64 channels = job.layer.channels;
    copy_pixels(line->values, kPanel, input + first_pixel * channels + channel, channels, count,
                width);
    return;
  }
  Product product{input + first_pixel * depth,
                  depth,
                  at<const float>(job.expansion_weights) + channel * depth,
                  0,
                  depth,
                  job.expansion_bias ? at<const float>(job.expansion_bias) + channel : nullptr,
                  nullptr,
                  line->values,
                  kPanel,
                  job.expansion_activation == kRelu};
  i64 x = 0;
  while (x < count) {
    // Tiles of 6 and 4 pixels add up to any even count, and both hide the latency of their sums.
    const i64 rest = count - x;
    const int step = rest > 8 || rest == 6 ? expand_pixels<6>(product, 6, width)
                                           : expand_pixels<4>(product, smaller(rest, 4), width);
    x += step, product.left += step * depth, product.output += step * kPanel;
  }
  if (!product.relu) {
    apply_activation(job.expansion_activation, line->values, round_to_bundles(count));
  }
  if (x > count || count * kPanel % kBundleFloats) {
    memset(line + count, 0, kOverrunPixels * sizeof(Pixel));
  }
}

// Filters kRunPixels pixels from `x` on, in the vector of channels that starts at `lane`.
template <int kSide, int kStride>
DNNFL_INLINE void filter_run(const Pixel* const (&lines)[kSide], i64 x, int lane,
                             const float* weights, Floats bias, Pixel* output) {
  Floats sums[kRunPixels];
#pragma GCC unroll 7
  for (int pixel = 0; pixel < kRunPixels; ++pixel) sums[pixel] = bias;
#pragma GCC unroll 3
  for (int y = 0; y < kSide; ++y) {
    Floats taps[kSide];
#pragma GCC unroll 7
    for (int tap = 0; tap < kSide; ++tap) {
      taps[tap] = load(weights + (y * kSide + tap) * kPanel + lane);
    }
    const float* line = lines[y][x * kStride].values + lane;
#pragma GCC unroll 19
    for (int index = 0; index < (kRunPixels - 1) * kStride + kSide; ++index) {
      const Floats value = pin_order(load(line + index * kPanel));
#pragma GCC unroll 7
      for (int pixel = 0; pixel < kRunPixels; ++pixel) {
        const int tap = index - pixel * kStride;
        if (tap >= 0 && tap < kSide) accumulate_product(sums[pixel], value, taps[tap]);
      }
    }
  }
#pragma GCC unroll 7
  for (int pixel = 0; pixel < kRunPixels; ++pixel) {
    store(output[x + pixel].values + lane, sums[pixel]);
  }
}

// Some output lines of one image's panel.
struct Band {
  i64 image, panel, first_y, last_y;
  bool is_continued;  // Whether the ring buffer holds the input of the line before `first_y`.
};

// Prefetches one panel's share of the next band's input and output, in memory order.
class BandPrefetcher {
 public:
  // `advance` is called `line_run_count` times for each line of `band`.
  DNNFL_INLINE BandPrefetcher(const Depthwise& job, const Band& band, i64 line_run_count) {
    const Convolution& layer = job.layer;
    const i64 depth = job.expansion_weights ? job.expansion_depth : layer.channels;
    const i64 input_line_bytes = layer.width * depth * sizeof(float);
    const i64 output_line_bytes = layer.out_width * layer.channels * sizeof(float);
    const i64 overlap = layer.filter_height - layer.stride_y - layer.padding_y;
    const i64 input_y =
        band.last_y * layer.stride_y + (band.last_y < layer.out_height ? overlap : 0);
    const i64 earlier_steps = band.panel * (band.last_y - band.first_y) * line_run_count;
    input_step_ = divide_up(layer.stride_y * input_line_bytes,
                            divide_up(layer.channels, kPanel) * line_run_count);
    input_ = layer.input + (band.image * layer.height + input_y) * input_line_bytes;
    output_ = layer.output + (band.image * layer.out_height + band.last_y) * output_line_bytes;
    input_ += earlier_steps * input_step_, output_ += earlier_steps * kOutputStep;
  }

  DNNFL_INLINE void advance() {
    prefetch<2>(input_, input_step_);
    prefetch<2>(output_, kOutputStep);
    input_ += input_step_, output_ += kOutputStep;
  }

 private:
  static constexpr int kOutputStep = kRunPixels * sizeof(Pixel);
  i64 input_, output_, input_step_;
};

// The buffers of one thread, and its loop over a band.
template <int kSide, int kStride>
class BandFilter {
 public:
  // `line_sums` receives each output line's sum, by image, panel and line, unless it is null.
  DNNFL_INLINE BandFilter(const Depthwise& job, i64 ring_count, Pixel* line_sums)
      : job_(job),
        ring_count_(ring_count),
        line_sums_(line_sums),
        run_width_(divide_up(job.layer.out_width, kRunPixels) * kRunPixels),
        line_size_(run_width_ * kStride + kSide + kOverrunPixels),
        buffer_(new Pixel[(ring_count * kSide + 2) * line_size_]()) {}

  void run(const Band band) {
    const Convolution layer = job_.layer;
    const i64 channels = layer.channels, channel = band.panel * kPanel, line_size = line_size_;
    const int width = smaller(kPanel, channels - channel);
    const float* weights = at<const float>(layer.weights) + channel * kSide * kSide;
    Pixel *sums = buffer_.get(), *zeros = sums + line_size;
    Pixel* ring = zeros + (1 + band.panel % ring_count_ * kSide) * line_size;
    const i64 pixel_bytes = channels * sizeof(float), panel_count = divide_up(channels, kPanel);
    BandPrefetcher prefetcher(job_, band, run_width_ / kRunPixels);
    for (i64 out_y = band.first_y; out_y < band.last_y; ++out_y) {
      const Pixel* lines[kSide];
      const int kept_count = out_y > band.first_y || band.is_continued ? kSide - kStride : 0;
      for (int index = 0; index < kSide; ++index) {
        const i64 y = out_y * kStride - layer.padding_y + index;
        Pixel* line = y < 0 || y >= layer.height ? zeros : ring + y % kSide * line_size;
        if (line != zeros && index >= kept_count) {
          read_line(job_, (band.image * layer.height + y) * layer.width, channel, width,
                    line + layer.padding_x);
        }
        lines[index] = line;
      }
      const i64 offset =
          (band.image * layer.out_height + out_y) * layer.out_width * channels + channel;
      for (i64 x = 0; x < run_width_; x += kRunPixels) {
        prefetcher.advance();
        // The pixels of a panel are too far apart for a hardware prefetcher.
        const i64 below =
            layer.output + offset * sizeof(float) + (layer.out_width + x) * pixel_bytes;
#pragma GCC unroll 7
        for (int pixel = 0; pixel < kRunPixels; ++pixel) prefetch(below + pixel * pixel_bytes, 1);
        for (int lane = 0; lane < width; lane += kWidth) {
          const Floats bias =
              layer.bias ? load(at<const float>(layer.bias) + channel + lane) : Floats{};
          filter_run<kSide, kStride>(lines, x, lane, weights, bias, sums);
        }
      }
      for (i64 x = 0; layer.residual && x < layer.out_width; ++x) {
        const float* residual = at<const float>(layer.residual) + offset + x * channels;
#pragma omp simd
        for (int lane = 0; lane < width; ++lane) sums[x].values[lane] += residual[lane];
      }
      apply_activation(layer.activation, sums->values, round_to_bundles(layer.out_width));
      copy_pixels(at<float>(layer.output) + offset, channels, sums->values, kPanel, layer.out_width,
                  width);
      if (line_sums_) {
        line_sums_[(band.image * panel_count + band.panel) * layer.out_height + out_y] =
            sum_pixels(sums, layer.out_width);
      }
    }
  }

 private:
  const Depthwise& job_;
  const i64 ring_count_;
  Pixel* const line_sums_;
  const i64 run_width_, line_size_;
  // A line of outputs, a line of zeros, and the ring buffers.
  const std::unique_ptr<Pixel[]> buffer_;
};

template <int kSide, int kStride>
void filter_images(const Depthwise& job, Pixel* line_sums, int threads) {
  const i64 height = job.layer.out_height, panel_count = divide_up(job.layer.channels, kPanel);
  // A large image is divided into bands, whose panels are computed together, so that memory is
  // accessed in order. A small one is divided by panel, so that the weights are read once.
  const bool is_large = height > kMaxSmallHeight;
  const i64 group_size = is_large ? panel_count : 1, group_count = panel_count / group_size;
  const i64 max_line_count = is_large ? kBandHeight : kSmallTaskCount * height;
  const auto filter_lines = [&](TaskQueue queue) {
    BandFilter<kSide, kStride> filter(job, group_size, line_sums);
    i64 previous_end = 0;
    for (TaskRange tasks = {}; queue.refill(tasks, max_line_count);) {
      const i64 line = tasks.begin;
      const i64 image = line / height / group_count, group = line / height % group_count;
      const i64 y = line % height, count = smaller(height - y, tasks.size());
      for (i64 panel = group * group_size; panel < (group + 1) * group_size; ++panel) {
        filter.run({image, panel, y, y + count, y && line == previous_end});
      }
      previous_end = tasks.begin += count;
    }
  };
  const i64 lines = job.layer.images * group_count * height;
  run_balanced(lines, lines * job.layer.out_width * group_size * kPanel, threads, filter_lines);
}

template <int kStride>
auto select_filter(i64 side) {
  return side == 3   ? filter_images<3, kStride>
         : side == 5 ? filter_images<5, kStride>
                     : filter_images<7, kStride>;
}

void depthwise(const Depthwise& job, int threads) {
  const Convolution& layer = job.layer;
  const auto filter = layer.stride_x == 1 ? select_filter<1>(layer.filter_width)
                                          : select_filter<2>(layer.filter_width);
  const i64 panel_count = divide_up(layer.channels, kPanel);
  const i64 task_count = layer.images * panel_count;
  // Sums by line make the means independent of how the threads divide the lines.
  const std::unique_ptr<Pixel[]> line_sums(job.means ? new Pixel[task_count * layer.out_height]
                                                     : nullptr);
  filter(job, line_sums.get(), threads);
  for (i64 task = 0; job.means && task < task_count; ++task) {
    Pixel total = sum_pixels(&line_sums[task * layer.out_height], layer.out_height);
    for (float& value : total.values) value /= layer.out_height * layer.out_width;
    const i64 channel = task % panel_count * kPanel;
    copy_floats(at<float>(job.means) + task / panel_count * layer.channels + channel, total.values,
                smaller(kPanel, layer.channels - channel));
  }
}

}  // namespace depthwise_convolution
}  // namespace
}  // namespace dnnfl
