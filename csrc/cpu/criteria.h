// From neurons' values to marks.
#pragma once

#include "../core/cover.h"
#include "../core/criteria.h"
#include "loops.h"

namespace dnnfl {
namespace {

// Neurons whose bounds stay in cache while every row passes them.
constexpr int kStrip = 256 * kWordBits;
// Values that are prefetched, or passed over as too small, at once.
constexpr int kBlock = 256;

// Calls `body(row, first neuron, count)` for each strip of each row.
template <class Body>
void each_strip(const MarkJob& job, int threads, Body body) {
  const i64 tasks = divide_up(job.neurons, kStrip) * job.rows;
  in_parallel(tasks, job.rows * job.neurons, threads, [&](i64 begin, i64 end) {
    for (i64 task = begin; task < end; ++task) {
      const i64 first = task / job.rows * kStrip;
      body(task % job.rows, first, static_cast<int>(smaller(kStrip, job.neurons - first)));
    }
  });
}

// Calls `body(index in the strip, value)` for each neuron of a strip, and flags a non-finite one.
template <class Body>
DNNFL_INLINE void each_value(const MarkJob& job, i64 row, i64 first, int count, Body body) {
  u32 gathered = 0;
  const Layer* layer = layer_of(job, first);
  for (i64 done = 0; done < count; ++layer) {
    const float* values = value_at(layer, row, first + done);
    const i64 size = smaller(count, layer[1].start - first) - done;
    for (i64 start = 0; start < size; start += kBlock) {
      const i64 end = smaller(start + kBlock, size);
      prefetch(reinterpret_cast<i64>(values + start) + kAhead, (end - start) * sizeof(float));
#pragma omp simd reduction(| : gathered)
      for (i64 index = start; index < end; ++index) {
        body(done + index, values[index]);
        gathered |= nonfinite(values[index]);
      }
    }
    done += size;
  }
  flag_row(job, row, gathered);
}

template <bool kBelow>
void exceed_strip(const MarkJob& job, i64 row, i64 first, int count) {
  const float* bounds = at<const float>(kBelow ? job.low : job.high) + first;
  const int padded = divide_up(count, kWordBits) * kWordBits;
  u8 answers[kStrip];
  memset(answers + count, 0, padded - count);
  each_value(job, row, first, count, [&answers, bounds](i64 place, float value) {
    answers[place] = beyond(value, bounds[place], kBelow);
  });
  u64* out = at<u64>(job.out) + row * job.out_stride + first / kWordBits;
  for (int word = 0; word < padded / kWordBits; ++word)
    out[word] = as_word(answers + word * kWordBits);
}

void exceed(const MarkJob& job, int threads) {
  MarkJob lower = job;
  if (job.high) lower.out += divide_up(job.neurons, kWordBits) * sizeof(u64);
  each_strip(job, threads, [&](i64 row, i64 first, int count) {
    if (job.high) exceed_strip<false>(job, row, first, count);
    if (job.low) exceed_strip<true>(lower, row, first, count);
  });
}

void sections(const MarkJob& job, int threads) {
  each_strip(job, threads, [&](i64 row, i64 first, int count) {
    const float *low = at<const float>(job.low) + first, *high = at<const float>(job.high) + first;
    const double parts = job.number;
    short* out = at<short>(job.out) + row * job.out_stride + first;
    each_value(job, row, first, count, [=](i64 place, float value) {
      out[place] = section(value, low[place], high[place], parts);
    });
  });
}

// Only a block whose peak could beat the best so far is ranked neuron by neuron.
DNNFL_INLINE i64 next_in_layer(const MarkJob& job, const Layer* layer, i64 row, i64 ceiling) {
  const i64 start = layer[0].start, size = layer[1].start - start;
  const float* values = value_at(layer, row, start);
  i64 best = kBelowRanks;
  u32 gathered = 0;
  for (i64 first = 0; first < size; first += kBlock) {
    const i64 end = smaller(first + kBlock, size);
    int peak = ordinal(values[first]);
    prefetch(reinterpret_cast<i64>(values + first) + kAhead, (end - first) * sizeof(float));
    for (i64 index = first; index < end; ++index) {
      const int value = ordinal(values[index]);
      peak = value > peak ? value : peak;
      gathered |= nonfinite(values[index]);
    }
    if (ranked(peak, start + first) > best) {
      const i64 rank = next_rank(values, start, first, end, 1, ceiling);
      best = rank > best ? rank : best;
    }
  }
  flag_row(job, row, gathered);
  return best;
}

void top(const MarkJob& job, int threads) {
  in_parallel(job.rows * job.layers, job.rows * job.neurons, threads, [job](i64 begin, i64 end) {
    for (i64 task = begin; task < end; ++task) {
      const Layer* layer = at<const Layer>(job.table) + task % job.layers;
      i64 rank = kAboveRanks;
      for (i64 place = 0; place < job.number; ++place) {
        rank = next_in_layer(job, layer, task / job.layers, rank);
        at<int>(job.out)[task * job.number + place] = neuron_of(rank);
      }
    }
  });
}

}  // namespace
}  // namespace dnnfl
