// Max and average pooling.
#pragma once

#include "../core/arguments.h"
#include "../core/pooling.h"
#include "loads.cuh"
#include "threads.cuh"

namespace dnnfl {

// A thread makes 16 bytes of one output pixel. torch's channels-last pooling moves one element at a
// time, and takes over half of Inception-V3's forward pass.
template <class Format>
__device__ void pool(const Pool& job) {
  using Word = typename Format::Word;
  using Wide = Load<Word, true>;
  const u32 index = blockIdx.x * kThreads + threadIdx.x;
  const u32 loads = job.loads, out_width = job.out_width;
  const int height = job.height, width = job.width, size = job.size;
  const i64 per_image = job.out_height * job.out_width * job.loads;
  if (index >= per_image) return;
  const int top = index / loads / out_width * job.stride - job.padding;
  const int left = index / loads % out_width * job.stride - job.padding;
  const bool average = job.average;
  for (i64 row = blockIdx.y; row < job.rows; row += gridDim.y) {
    const uint4* image = at<const uint4>(job.input) + row * height * width * loads + index % loads;
    float totals[Wide::kElements];
#pragma unroll
    for (float& total : totals) total = empty_window(average);
    for (int y = top < 0 ? 0 : top; y < top + size && y < height; ++y) {
#pragma unroll 3
      for (int x = left < 0 ? 0 : left; x < left + size && x < width; ++x) {
        const Wide pixel = bit_cast<Wide>(__ldg(image + (y * width + x) * loads));
#pragma unroll
        for (int element = 0; element < Wide::kElements; ++element) {
          const u32 cell = pixel.cells[element / Wide::kParts];
          const float value = Format::value(cell >> (element % Wide::kParts * 16));
          totals[element] = pooled(average, totals[element], value);
        }
      }
    }
    const float scale = window_scale(average, size);
    Wide result = {};
#pragma unroll
    for (int element = 0; element < Wide::kElements; ++element) {
      const u32 word = Format::word(totals[element] * scale);
      result.cells[element / Wide::kParts] |= word << (element % Wide::kParts * 16);
    }
    at<uint4>(job.output)[row * per_image + index] = bit_cast<uint4>(result);
  }
}

}  // namespace dnnfl
