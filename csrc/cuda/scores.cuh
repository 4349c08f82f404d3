// Scoring counts under the formulas.
#pragma once

#include "../core/arguments.h"
#include "../core/formulas.h"
#include "threads.cuh"

namespace dnnfl {

// A warp scores a span.
__device__ inline void score_spans(const Score& job) {
  const i64 index = (i64{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  if (index >= job.span_count) return;
  const Span span = at<const Span>(job.spans)[index];
  double peaks[kFormulas] = {};
  int ties[kFormulas] = {};
#pragma unroll 4
  for (i64 neuron = threadIdx.x % kWarp; neuron < span.length; neuron += kWarp) {
    const double ef = __ldg(at<const i64>(job.ef) + span.start + neuron);
    const double ep = __ldg(at<const i64>(job.ep) + span.start + neuron);
    i64 row = 0;
#pragma unroll
    for (int formula = 0; formula < kFormulas; ++formula) {
      if (!(job.formulas >> formula & 1)) continue;
      const double value = score(formula, ef, ep, span.failed, span.passed);
      ties[formula] = value > peaks[formula] ? 1 : ties[formula] + (value == peaks[formula]);
      peaks[formula] = fmax(value, peaks[formula]);
      if (job.scores) {
        at<double>(job.scores)[row++ * job.score_stride + span.destination + neuron] = value;
      }
    }
  }
  i64 row = 0;
#pragma unroll
  for (int formula = 0; formula < kFormulas; ++formula) {
    if (!(job.formulas >> formula & 1)) continue;
    double peak = peaks[formula];
    for (int distance = kWarp / 2; distance; distance /= 2) {
      peak = fmax(peak, __shfl_xor_sync(kWholeWarp, peak, distance));
    }
    int total = peak == peaks[formula] ? ties[formula] : 0;
    for (int distance = kWarp / 2; distance; distance /= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
    }
    if (threadIdx.x % kWarp == 0) {
      at<double>(job.peaks)[row * job.span_count + index] = peak;
      at<i64>(job.ties)[row * job.span_count + index] = total;
    }
    ++row;
  }
}

}  // namespace dnnfl
