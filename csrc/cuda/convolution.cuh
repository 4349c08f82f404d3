// A 16-bit convolution that packs a bit per output while that output is in registers.
//
// It is meant for layers with few terms per output, whose time is that of their memory traffic.
// A warp computes 32 pixels by 64 channels. The order of a sum's terms is free, and the weights
// are permuted in advance, so each lane loads and stores 16 bytes without shared memory.
#pragma once

#include "../core/arguments.h"
#include "ampere.cuh"
#include "loads.cuh"
#include "threads.cuh"

namespace dnnfl {
namespace bit_convolution {

// Eight consecutive channels of one pixel.
using Vector = Load<u16, true>;

// A lane has one vector of each half of the channels, in every eighth pixel of its warp.
constexpr int kLanePixels = 4, kHalves = 2, kQuadLanes = 4;
constexpr int kWarpPixels = kLanePixels * kWarp / kQuadLanes;
constexpr int kWarpVectors = kHalves * kQuadLanes;

__device__ inline Vector load_vector(i64 address, i64 index) {
  return Vector::from(at<const u16>(address) + index * Vector::kElements);
}

template <class Format>
__device__ float get_element(const Vector& vector, int index) {
  return Format::value(vector.cells[index / 2] >> (index % 2 * 16));
}

// Reads the input windows of a lane's pixels: every fourth vector, from the lane's own on.
class WindowReader {
 public:
  __device__ WindowReader(const Convolution& layer, const u32 (&pixels)[kLanePixels])
      : layer_(layer), pixel_vectors_(layer.channels / Vector::kElements) {
    const u32 out_width = layer.out_width;
#pragma unroll
    for (int index = 0; index < kLanePixels; ++index) {
      tops_[index] = pixels[index] / out_width * layer.stride_y - layer.padding_y;
      lefts_[index] = pixels[index] % out_width * layer.stride_x - layer.padding_x;
    }
    advance(threadIdx.x % kQuadLanes);
  }

  // Each lane of four takes other cache lines of the first tap, which is a 1 x 1 filter's only one.
  __device__ void prefetch() const {
    const u32 offset = threadIdx.x % kQuadLanes * kPrefetchVectors;
#pragma unroll
    for (int index = 0; index < kLanePixels; ++index) {
      if (offset < pixel_vectors_ && is_inside(index)) {
        prefetch_line(at<const uint4>(layer_.input) + locate_pixel(index) + offset);
      }
    }
  }

  // Zeros in the padding and past a window's end.
  __device__ void read(Vector (&vectors)[kLanePixels]) {
#pragma unroll
    for (int index = 0; index < kLanePixels; ++index) {
      vectors[index] =
          is_inside(index) ? load_vector(layer_.input, locate_pixel(index) + vector_) : Vector{};
    }
    advance(kQuadLanes);
  }

  // The same for all lanes.
  __device__ u32 count_reads() const {
    const u32 tap_count = layer_.filter_height * layer_.filter_width;
    return (tap_count * pixel_vectors_ + kQuadLanes - 1) / kQuadLanes;
  }

 private:
  static constexpr int kPrefetchVectors = 64 / sizeof(Vector);

  __device__ u32 get_y(int index) const { return tops_[index] + tap_y_ * layer_.dilation_y; }

  __device__ u32 get_x(int index) const { return lefts_[index] + tap_x_ * layer_.dilation_x; }

  __device__ bool is_inside(int index) const {
    return get_y(index) < u32(layer_.height) && get_x(index) < u32(layer_.width) &&
           tap_y_ < u32(layer_.filter_height);
  }

  __device__ u32 locate_pixel(int index) const {
    const u32 line = blockIdx.y * layer_.height + get_y(index);
    return (line * layer_.width + get_x(index)) * pixel_vectors_;
  }

  __device__ void advance(u32 vector_count) {
#pragma unroll 1
    for (vector_ += vector_count; vector_ >= pixel_vectors_; vector_ -= pixel_vectors_) {
      if (++tap_x_ == u32(layer_.filter_width)) tap_x_ = 0, ++tap_y_;
    }
  }

  const Convolution& layer_;
  const u32 pixel_vectors_;
  u32 tops_[kLanePixels], lefts_[kLanePixels], tap_y_ = 0, tap_x_ = 0, vector_ = 0;
};

// A lane's sums, arranged as the fragments of `multiply_fragments`.
template <class Format>
class Sums {
 public:
  __device__ float& get(int pixel, int half, int element) {
    return fragments_[pixel / 2][half * kQuadLanes + element / 2][pixel % 2 * 2 + element % 2];
  }

  // Adds 32 terms to each sum. `first_weight` is the index of this lane's first vector of them.
  __device__ void add_products(const Vector (&inputs)[kLanePixels], i64 weights, i64 first_weight) {
#pragma unroll
    for (int column = 0; column < kWarpVectors; ++column) {
      const Vector weight = load_vector(weights, first_weight + column * kWarp);
#pragma unroll
      for (int cell = 0; cell < Vector::kCells; cell += 2) {
#pragma unroll
        for (int pixel = 0; pixel < kLanePixels; pixel += 2) {
          const u32 *upper = inputs[pixel].cells + cell, *lower = inputs[pixel + 1].cells + cell;
          multiply_fragments<Format>(fragments_[pixel / 2][column],
                                     {upper[0], lower[0], upper[1], lower[1]},
                                     {weight.cells[cell], weight.cells[cell + 1]});
        }
      }
    }
  }

  __device__ Vector round(int pixel, int half, bool relu) {
    Vector result;
#pragma unroll
    for (int cell = 0; cell < Vector::kCells; ++cell) {
      result.cells[cell] =
          round_pair<Format>(get(pixel, half, 2 * cell), get(pixel, half, 2 * cell + 1), relu);
    }
    return result;
  }

 private:
  float fragments_[kLanePixels / 2][kWarpVectors][4];
};

// Bit i tells whether element i is active.
template <class Format>
__device__ u32 pack_vector(const Tests<Format, u32>& test, const Vector& vector) {
  u32 pairs = 0;
#pragma unroll
  for (int cell = 0; cell < Vector::kCells; ++cell) {
    pairs |= test.active(vector.cells[cell]) >> (15 - 2 * cell);
  }
  return (pairs | pairs >> 15) & 0xff;
}

// Byte j of lane i's result is byte i of lane j's `bytes`, within each four lanes.
__device__ inline u32 transpose_quad(u32 bytes) {
  u32 result = 0;
#pragma unroll
  for (int source = 0; source < kQuadLanes; ++source) {
    const u32 word = __shfl_sync(kWholeWarp, bytes, source, kQuadLanes);
    result |= (word >> (threadIdx.x % kQuadLanes * 8) & 0xff) << (source * 8);
  }
  return result;
}

// A row of the grid is an image.
template <class Format>
__device__ void convolve(const BitConvolution& job) {
  const Convolution& layer = job.layer;
  const u32 warp = thread_in_row() / kWarp, lane = threadIdx.x % kWarp;
  const u32 pixel_vectors = layer.out_channels / Vector::kElements;
  const u32 panel_count = pixel_vectors / kWarpVectors, panel = warp % panel_count;
  const u32 pixel_count = layer.out_height * layer.out_width;
  if (warp / panel_count * kWarpPixels >= pixel_count) return;
  const u32 first_pixel = warp / panel_count * kWarpPixels + lane / kQuadLanes;
  const u32 first_vector = panel * kWarpVectors + lane % kQuadLanes;
  // A lane past the end repeats the last pixel, and writes the same values to it.
  const auto get_pixel = [&](u32 index) {
    const u32 pixel = first_pixel + index * (kWarp / kQuadLanes);
    return pixel < pixel_count ? pixel : pixel_count - 1;
  };
  const auto locate_output = [&](int index, int half) {
    const u32 pixel = blockIdx.y * pixel_count + get_pixel(index);
    return i64{pixel * pixel_vectors + first_vector} + half * kQuadLanes;
  };

  WindowReader windows(layer, {get_pixel(0), get_pixel(1), get_pixel(2), get_pixel(3)});
  windows.prefetch();
  // The sums start from the residual, so that it and the inputs are awaited together.
  Sums<Format> sums;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Vector bias = load_vector(layer.bias, first_vector + half * kQuadLanes);
#pragma unroll
    for (int index = 0; index < kLanePixels; ++index) {
      const Vector residual =
          layer.residual ? load_vector(layer.residual, locate_output(index, half)) : Vector{};
#pragma unroll
      for (int element = 0; element < Vector::kElements; ++element) {
        sums.get(index, half, element) =
            get_element<Format>(bias, element) + get_element<Format>(residual, element);
      }
    }
  }
  const u32 step_count = windows.count_reads();
#pragma unroll 1
  for (u32 step = 0; step < step_count; ++step) {
    Vector inputs[kLanePixels];
    windows.read(inputs);
    sums.add_products(inputs, layer.weights,
                      (panel * step_count + step) * kWarpVectors * kWarp + lane);
  }

  const Tests<Format, u32> test(job.threshold);
  u32 bytes[kHalves] = {}, nonfinite = 0;
#pragma unroll
  for (int index = 0; index < kLanePixels; ++index) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Vector result = sums.round(index, half, layer.activation);
      at<uint4>(layer.output)[locate_output(index, half)] = bit_cast<uint4>(result);
      bytes[half] |= pack_vector(test, result) << (index * 8);
#pragma unroll
      for (const u32 cell : result.cells) nonfinite |= test.nonfinite(cell);
    }
  }
  const u64 low = transpose_quad(bytes[0]), high = transpose_quad(bytes[1]);
  u64* bits = at<u64>(job.bits + blockIdx.y * job.bit_stride);
  bits[get_pixel(lane % kQuadLanes) * panel_count + panel] = low | high << 32;
  if (test.any_nonfinite(nonfinite)) set_flag(job.flags + blockIdx.y * job.flag_stride);
}

}  // namespace bit_convolution
}  // namespace dnnfl
