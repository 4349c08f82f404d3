// Scoring counts under the formulas.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "../core/formulas.h"
#include "loops.h"

namespace dnnfl {
namespace {

template <int formula>
void score_span(const Score& job, i64 index, const double* ef, const double* ep, i64 row) {
  if constexpr (formula < kFormulas) {
    if (job.formulas >> formula & 1) {
      const Span span = at<const Span>(job.spans)[index];
      const double failed = span.failed, passed = span.passed;
      double scores[kTile];
      double peak = 0;
#pragma omp simd reduction(max : peak)
      for (i64 neuron = 0; neuron < span.length; ++neuron) {
        scores[neuron] = dnnfl::score(formula, ef[neuron], ep[neuron], failed, passed);
        peak = scores[neuron] > peak ? scores[neuron] : peak;
      }
      i64 ties = 0;
      for (i64 neuron = 0; neuron < span.length; ++neuron) ties += scores[neuron] == peak;
      at<double>(job.peaks)[row * job.span_count + index] = peak;
      at<i64>(job.ties)[row * job.span_count + index] = ties;
      if (job.scores) {
        memcpy(at<double>(job.scores) + row * job.score_stride + span.destination, scores,
               span.length * sizeof(double));
      }
      ++row;
    }
    score_span<formula + 1>(job, index, ef, ep, row);
  }
}

void score(const Score& job, int threads) {
  in_parallel(job.span_count, job.span_count * kTile, threads, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const Span span = at<const Span>(job.spans)[index];
      double ef[kTile], ep[kTile];
      for (i64 neuron = 0; neuron < span.length; ++neuron) {
        ef[neuron] = at<const i64>(job.ef)[span.start + neuron];
        ep[neuron] = at<const i64>(job.ep)[span.start + neuron];
      }
      score_span<0>(job, index, ef, ep, 0);
    }
  });
}

}  // namespace
}  // namespace dnnfl
