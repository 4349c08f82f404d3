// Summing a statistic over the positions of each channel.
#pragma once

#include "../core/arguments.h"
#include "../core/statistics.h"
#include "loads.cuh"
#include "threads.cuh"

namespace dnnfl {

// One block's share of a row of channel sums.
template <class Statistic>
struct Share {
  using Word = typename Statistic::Test::Word;
  using Total = typename Statistic::Total;
  static constexpr int kTerms = Statistic::kTerms;
  static constexpr int kBatch = 4;  // Loads that a thread keeps in flight.

  Statistic statistic;
  const Word* x;
  const Word* y;
  i64 channels, positions;
  i64 index, count;  // This is share `index` of `count`.
  double* out;
  i64 plane_stride;
  u32 nonfinite;

  // Adds the loads at first, first + step, ... below end. Element e of each goes to totals[e % kN].
  template <bool kWide, int kN>
  __device__ void add(i64 first, i64 end, i64 step, Total (&totals)[kTerms][kN]) {
    using Item = Load<Word, kWide>;
    for (i64 start = first; start < end; start += kBatch * step) {
      Item xs[kBatch], ys[kBatch];
#pragma unroll
      for (int item = 0; item < kBatch; ++item) {
        if (start + item * step < end) {
          xs[item] = Item::from(x + start + item * step);
          if (kTerms > 1 && x != y) ys[item] = Item::from(y + start + item * step);
        }
      }
#pragma unroll
      for (int item = 0; item < kBatch; ++item) {
        if (start + item * step >= end) break;
#pragma unroll
        for (int element = 0; element < Item::kElements; ++element) {
          const u32 cell = xs[item].cells[element / Item::kParts];
          const u32 other = kTerms > 1 && x != y ? ys[item].cells[element / Item::kParts] : cell;
          nonfinite |= Statistic::Test::nonfinite(cell);
#pragma unroll
          for (int term = 0; term < kTerms; ++term) {
            totals[term][element % kN] += statistic.term(term, cell, other, element % Item::kParts);
          }
        }
      }
    }
  }

  // The share is a range of positions. Threads form a table: a column per load of channels.
  template <bool kWide>
  __device__ void sum_interleaved(Total* table) {
    constexpr int kN = Load<Word, kWide>::kElements;
    const i64 first = positions * index / count, last = positions * (index + 1) / count;
    for (i64 channel = 0; channel < channels && first < last; channel += kThreads * kN) {
      const int columns = smaller(kThreads, (channels - channel) / kN);
      const int lines = kThreads / columns;
      const int line = threadIdx.x / columns;
      Total totals[kTerms][kN] = {};
      if (line < lines) {
        add<kWide>((first + line) * channels + channel + threadIdx.x % columns * kN,
                   last * channels, lines * channels, totals);
      }
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
#pragma unroll
        for (int element = 0; element < kN; ++element) {
          table[threadIdx.x * kN + element] = totals[term][element];
        }
        __syncthreads();
        for (int column = threadIdx.x; column < columns * kN; column += kThreads) {
          Total total = 0;
          for (int entry = 0; entry < lines; ++entry) total += table[entry * columns * kN + column];
          atomicAdd(out + term * plane_stride + channel + column, static_cast<double>(total));
        }
        __syncthreads();
      }
    }
  }

  // The share is a range of channels, each summed by a group of threads sized to its length.
  __device__ void sum_planar() {
    constexpr int kN = Load<Word, true>::kElements;
    int group = 2;
    while (group < kThreads && group * 2 * kBatch * kN <= positions) group *= 2;
    const int member = threadIdx.x % group;
    const bool wide = (reinterpret_cast<u64>(x) ^ reinterpret_cast<u64>(y)) % sizeof(uint4) == 0;
    const i64 last = channels * (index + 1) / count;
    for (i64 base = channels * index / count; base < last; base += kThreads / group) {
      const i64 channel = base + threadIdx.x / group;
      Total totals[kTerms][1] = {};
      if (channel < last) {
        const i64 start = channel * positions, end = start + positions;
        const i64 to_boundary = -reinterpret_cast<u64>(x + start) % sizeof(uint4) / sizeof(Word);
        const i64 head = wide ? smaller(start + to_boundary, end) : end;
        const i64 tail = head + (end - head) / kN * kN;
        add<true>(head + member * kN, tail, group * kN, totals);
        add<false>(start + member, head, group, totals);
        add<false>(tail + member, end, group, totals);
      }
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        Total total = totals[term][0];
        for (int distance = smaller(group, kWarp) / 2; distance; distance /= 2) {
          total += __shfl_xor_sync(kWholeWarp, total, distance);
        }
        if (channel < last && member % kWarp == 0) {
          atomicAdd(out + term * plane_stride + channel, static_cast<double>(total));
        }
      }
    }
  }
};

// A task is one block's share of a row.
template <class Statistic>
__device__ void sum_channels(const Scan& scan) {
  using Word = typename Statistic::Test::Word;
  constexpr int kN = Load<Word, true>::kElements;
  __shared__ typename Statistic::Total table[kThreads * kN];
  const int which = source_of(scan, blockIdx.x);
  const Source& source = scan.sources[which];
  const i64 end = which + 1 < scan.count ? scan.sources[which + 1].first_task : scan.tasks;
  for (i64 row = blockIdx.y; row < scan.rows; row += gridDim.y) {
    Share<Statistic> share{Statistic(scan.threshold),
                           row_of<Word>(source, source.data, row),
                           row_of<Word>(source, source.other, row),
                           source.channels,
                           source.positions,
                           blockIdx.x - source.first_task,
                           end - source.first_task,
                           at<double>(scan.out) + row * scan.out_stride + source.offset,
                           scan.plane_stride,
                           0};
    if (!source.interleaved) {
      share.sum_planar();
    } else if (source.channels % kN == 0 && aligned(share.x) && aligned(share.y)) {
      share.template sum_interleaved<true>(table);
    } else {
      share.template sum_interleaved<false>(table);
    }
    if (Statistic::Test::any_nonfinite(share.nonfinite)) flag_nonfinite(scan, source, row);
  }
}

}  // namespace dnnfl
