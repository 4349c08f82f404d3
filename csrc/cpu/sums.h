// Summing a statistic over the positions of each channel.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "../core/statistics.h"
#include "loops.h"

namespace dnnfl {
namespace {

// The longest run that is summed in a statistic's narrow type.
constexpr int kRun = 256;

// Sums channels [first, last) of one row into `out`. Returns whether any element is non-finite.
template <class Statistic, class Word>
bool sum_interleaved(const Statistic statistic, const Source& source, const Word* x, const Word* y,
                     i64 first, i64 last, double* out, i64 plane_stride) {
  Word nonfinite = 0;
  for (i64 channel = first; channel < last; channel += kTile) {
    const int width = smaller(kTile, last - channel);
    for (i64 start = 0; start < source.positions; start += kRun) {
      typename Statistic::Total totals[Statistic::kTerms][kTile];
      for (auto& total : totals) memset(total, 0, width * sizeof total[0]);
      for (i64 position = start; position < smaller(start + kRun, source.positions); ++position) {
        const i64 base = position * source.channels + channel;
        prefetch(reinterpret_cast<i64>(x + base) + kAhead, width * sizeof(Word));
        for (int lane = 0; lane < width; ++lane) {
          for (int term = 0; term < Statistic::kTerms; ++term) {
            totals[term][lane] += statistic.term(term, x[base + lane], y[base + lane], 0);
          }
          nonfinite |= Statistic::Test::nonfinite(x[base + lane]);
        }
      }
      for (int term = 0; term < Statistic::kTerms; ++term) {
        for (int lane = 0; lane < width; ++lane) {
          out[term * plane_stride + channel + lane] += totals[term][lane];
        }
      }
    }
  }
  return Statistic::Test::any_nonfinite(nonfinite);
}

template <class Statistic, class Word>
bool sum_planar(const Statistic statistic, const Source& source, const Word* x, const Word* y,
                i64 first, i64 last, double* out, i64 plane_stride) {
  constexpr int kLast = Statistic::kTerms - 1;
  Word nonfinite = 0;
  for (i64 channel = first; channel < last; ++channel) {
    const i64 end = (channel + 1) * source.positions;
    for (i64 start = channel * source.positions; start < end; start += kTile) {
      const int length = smaller(kTile, end - start);
      typename Statistic::Total first_total = 0, last_total = 0;
      prefetch(reinterpret_cast<i64>(x + start) + kAhead, length * sizeof(Word));
#pragma omp simd reduction(+ : first_total, last_total) reduction(| : nonfinite)
      for (int index = 0; index < length; ++index) {
        first_total += statistic.term(0, x[start + index], y[start + index], 0);
        if (kLast) last_total += statistic.term(kLast, x[start + index], y[start + index], 0);
        nonfinite |= Statistic::Test::nonfinite(x[start + index]);
      }
      out[channel] += first_total;
      if (kLast) out[plane_stride + channel] += last_total;
    }
  }
  return Statistic::Test::any_nonfinite(nonfinite);
}

// Threads divide the (row, channel) pairs, so no two of them add to one total.
template <class Statistic>
void sum_channels(const Scan& scan, int threads) {
  using Word = typename Statistic::Test::Word;
  for (i64 index = 0; index < scan.count; ++index) {
    const Source& source = scan.sources[index];
    const i64 channels = source.channels;
    const auto sum =
        source.interleaved ? sum_interleaved<Statistic, Word> : sum_planar<Statistic, Word>;
    const i64 tasks = scan.rows * channels;
    in_parallel(tasks, tasks * source.positions, threads, [&](i64 begin, i64 end) {
      for (i64 row = begin / channels; row * channels < end; ++row) {
        const i64 first = begin > row * channels ? begin - row * channels : 0;
        if (sum(Statistic(scan.threshold), source, row_of<Word>(source, source.data, row),
                row_of<Word>(source, source.other, row), first,
                smaller(channels, end - row * channels),
                at<double>(scan.out) + row * scan.out_stride + source.offset, scan.plane_stride)) {
          flag_nonfinite(scan, source, row);
        }
      }
    });
  }
}

void hits(const Scan& scan, int threads) {
  with_format(scan.format,
              [&](auto format) { sum_channels<Hits<decltype(format)>>(scan, threads); });
}

void sums(const Scan& scan, int threads) {
  with_format(scan.format,
              [&](auto format) { sum_channels<Sums<decltype(format)>>(scan, threads); });
}

void moments(const Scan& scan, int threads) {
  with_format(scan.format,
              [&](auto format) { sum_channels<Moments<decltype(format)>>(scan, threads); });
}

}  // namespace
}  // namespace dnnfl
