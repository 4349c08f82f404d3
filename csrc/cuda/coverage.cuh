// From neurons' values to marks, and from marks to the covered set.
#pragma once

#include "../core/cover.h"
#include "../core/criteria.h"
#include "threads.cuh"

namespace dnnfl {

// A thread marks a neuron, and its warp writes half a word. Warps are whole or absent.
__device__ inline void exceed(const MarkJob& job) {
  const i64 neuron = thread_in_row();
  const i64 words = divide_up(job.neurons, kWordBits);
  if (neuron >= words * kWordBits) return;
  const bool real = neuron < job.neurons;
  const Layer* layer = layer_of(job, neuron);
  for (i64 row = blockIdx.y; row < job.rows; row += gridDim.y) {
    const float value = real ? *value_at(layer, row, neuron) : 0;
    flag_row(job, row, nonfinite(value));
    u64* out = at<u64>(job.out) + row * job.out_stride;
    for (int below = 0; below < 2; ++below) {
      const float* bounds = at<const float>(below ? job.low : job.high);
      if (!bounds) continue;
      const u32 bits = __ballot_sync(kWholeWarp, real && beyond(value, bounds[neuron], below));
      if (neuron % kWarp == 0) reinterpret_cast<u32*>(out)[neuron / kWarp] = bits;
      out += words;
    }
  }
}

// A thread marks a neuron.
__device__ inline void sections(const MarkJob& job) {
  const i64 neuron = thread_in_row();
  if (neuron >= job.neurons) return;
  const float low = at<const float>(job.low)[neuron], high = at<const float>(job.high)[neuron];
  const Layer* layer = layer_of(job, neuron);
  for (i64 row = blockIdx.y; row < job.rows; row += gridDim.y) {
    const float value = *value_at(layer, row, neuron);
    flag_row(job, row, nonfinite(value));
    at<short>(job.out)[row * job.out_stride + neuron] = section(value, low, high, job.number);
  }
}

// A warp ranks a layer.
__device__ inline void top(const MarkJob& job) {
  const i64 index = thread_in_row() / kWarp;
  if (index >= job.layers) return;
  const Layer* layer = at<const Layer>(job.table) + index;
  const i64 start = layer[0].start, size = layer[1].start - start;
  const int lane = threadIdx.x % kWarp;
  for (i64 row = blockIdx.y; row < job.rows; row += gridDim.y) {
    const float* values = value_at(layer, row, start);
    for (i64 place = lane; place < size; place += kWarp)
      flag_row(job, row, nonfinite(values[place]));
    int* out = at<int>(job.out) + (row * job.layers + index) * job.number;
    i64 rank = kAboveRanks;
    for (i64 place = 0; place < job.number; ++place) {
      rank = next_rank(values, start, lane, size, kWarp, rank);
      for (int distance = kWarp / 2; distance; distance /= 2) {
        const i64 other = __shfl_xor_sync(kWholeWarp, rank, distance);
        rank = other > rank ? other : rank;
      }
      if (lane == 0) out[place] = neuron_of(rank);
    }
  }
}

// The sum over the warp, in each of its threads.
__device__ inline u64 warp_total(u64 part) {
  for (int distance = kWarp / 2; distance; distance /= 2) {
    part += __shfl_xor_sync(kWholeWarp, part, distance);
  }
  return part;
}

// Returns how many of the items are new.
__device__ inline int add(const Cover& job, const Items& items) {
  if (!items.bits) return 0;
  return ones(items.bits & ~atomicOr(at<u64>(job.covered) + items.word, items.bits));
}

// A thread takes its columns through the rows in order. Where columns overlap there is only one
// block, so its barrier keeps the rows in order too.
template <class Form>
__device__ void cover(const Cover& job) {
  for (i64 row = 0; row < job.rows; ++row) {
    u64 total = 0, fresh = 0;
    for (i64 column = thread_in_row(); column < job.columns; column += i64{gridDim.x} * kThreads) {
      const Items items = items_at<Form>(job, row, column);
      total += ones(items.bits);
      fresh += add(job, items);
    }
    total = warp_total(total);
    fresh = warp_total(fresh);
    if (threadIdx.x % kWarp == 0 && total) {
      atomicAdd(at<u64>(job.totals) + row, total);
      atomicAdd(at<u64>(job.gains) + row, fresh);
    }
    __syncthreads();
  }
}

// One block does it all: a warp counts a leader, and the first thread keeps the heap.
template <class Form>
__device__ void greedy(const Cover& job) {
  static_assert(kLeaders * kWarp == kThreads, "a warp for each leader");
  __shared__ i64 gains[kLeaders];
  __shared__ i64 picked;
  Candidates candidates(job);
  const int place = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  for (i64 step = 0; step < job.steps && candidates.leader(0) >= 0; ++step) {
    const i64 row = candidates.leader(place);
    u64 total = 0;
    for (i64 group = lane; row >= 0 && group * kWordBits < job.columns; group += kWarp) {
      total += gain<Form>(job, row, group);
    }
    total = warp_total(total);
    if (lane == 0) gains[place] = total;
    __syncthreads();
    if (threadIdx.x == 0) picked = candidates.offer(gains);
    __syncthreads();
    for (i64 column = threadIdx.x; picked >= 0 && column < job.columns; column += kThreads) {
      add(job, items_at<Form>(job, picked, column));
    }
    __syncthreads();
  }
}

}  // namespace dnnfl
