// Max and average pooling, of float32 only. torch's also notes where each maximum lies.
#pragma once

#include "../core/arguments.h"
#include "../core/pooling.h"
#include "loops.h"

namespace dnnfl {
namespace {

// The pixels of an image that one output pixel sees.
struct Window {
  const float* corner;
  i64 height, width;
};

// Pools from `channel` on, in runs of kChannels channels whose totals stay in registers, then in
// shorter ones.
template <bool kAverage, int kChannels>
DNNFL_INLINE void pool_pixel(const Pool& job, const Window window, i64 channel, float* out) {
  const i64 channels = job.loads * 4;
  const float scale = window_scale(kAverage, job.size);
  for (; channel + kChannels <= channels; channel += kChannels) {
    float totals[kChannels];
    for (float& total : totals) total = empty_window(kAverage);
    for (i64 y = 0; y < window.height; ++y) {
      for (i64 x = 0; x < window.width; ++x) {
        const float* pixel = window.corner + (y * job.width + x) * channels + channel;
#pragma omp simd
        for (int lane = 0; lane < kChannels; ++lane) {
          totals[lane] = pooled(kAverage, totals[lane], pixel[lane]);
        }
      }
    }
    for (int lane = 0; lane < kChannels; ++lane) out[channel + lane] = totals[lane] * scale;
  }
  if constexpr (kChannels > 4) pool_pixel<kAverage, kChannels / 4>(job, window, channel, out);
}

template <bool kAverage>
void pool_line(const Pool job, i64 row, i64 out_y) {
  const i64 channels = job.loads * 4;
  const i64 top = out_y * job.stride - job.padding, y = top < 0 ? 0 : top;
  const float* line = at<const float>(job.input) + (row * job.height + y) * job.width * channels;
  float* out = at<float>(job.output) + (row * job.out_height + out_y) * job.out_width * channels;
  for (i64 out_x = 0; out_x < job.out_width; ++out_x) {
    const i64 left = out_x * job.stride - job.padding, x = left < 0 ? 0 : left;
    const Window window{line + x * channels, smaller(top + job.size, job.height) - y,
                        smaller(left + job.size, job.width) - x};
    pool_pixel<kAverage, 64>(job, window, 0, out + out_x * channels);
  }
}

void pool(const Pool& job, int threads) {
  const auto line = job.average ? pool_line<true> : pool_line<false>;
  const i64 elements = job.rows * job.height * job.width * job.loads * 4;
  in_parallel(job.rows * job.out_height, elements, threads, [&](i64 begin, i64 end) {
    for (i64 task = begin; task < end; ++task) {
      line(job, task / job.out_height, task % job.out_height);
    }
  });
}

}  // namespace
}  // namespace dnnfl
