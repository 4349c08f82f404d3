// ReLU in place, and its backward pass. A thread owns one lane of a tile: a byte of bits, and an
// element in each plane.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "../core/rectifier.h"
#include "threads.cuh"

namespace dnnfl {

// Replaces this thread's elements by `rewrite(element, plane)`, loading them all first.
template <class Word, class Rewrite>
__device__ void rewrite_lane(const Gate& job, i64 lane, Rewrite rewrite) {
  const i64 first = lane / kLanes * kTile + lane % kLanes;
  Word* data = at<Word>(job.data);
  Word elements[kPlanes];
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    const i64 index = first + element_in_tile(plane, 0);
    elements[plane] = index < job.size ? data[index] : 0;
  }
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    const i64 index = first + element_in_tile(plane, 0);
    if (index < job.size) data[index] = rewrite(elements[plane], plane);
  }
}

template <class Format>
__device__ void rectify(const Gate& job) {
  using Word = typename Format::Word;
  const i64 lane = thread_in_row();
  if (lane >= divide_up(job.size, kTile) * kLanes) return;
  u32 bits = 0;
  rewrite_lane<Word>(job, lane, [&](Word element, int plane) {
    bits |= u32{Rectifier<Format>::open(element)} << plane;
    return Rectifier<Format>::rectified(element);
  });
  at<u8>(job.bits)[lane] = static_cast<u8>(bits);
}

template <class Format>
__device__ void gate(const Gate& job) {
  using Word = typename Format::Word;
  const i64 lane = thread_in_row();
  if (lane >= divide_up(job.size, kTile) * kLanes) return;
  const Word bits = at<const u8>(job.bits)[lane];
  rewrite_lane<Word>(job, lane, [&](Word element, int plane) {
    return Rectifier<Format>::gated(element, bits, plane);
  });
}

}  // namespace dnnfl
