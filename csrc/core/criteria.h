// Which coverage items a neuron's value hits.
#pragma once

#include "arguments.h"
#include "elements.h"

namespace dnnfl {

// The layer that holds a neuron. The next entry of the table says where it ends.
DNNFL_INLINE const Layer* layer_of(const MarkJob& job, i64 neuron) {
  const Layer* layer = at<const Layer>(job.table);
  for (i64 count = job.layers; count > 1; count -= count / 2) {
    if (layer[count / 2].start <= neuron) layer += count / 2;
  }
  return layer;
}

// The address of one of a layer's neurons in a row.
DNNFL_INLINE const float* value_at(const Layer* layer, i64 row, i64 neuron) {
  return at<const float>(layer->data) + row * layer->row_stride + (neuron - layer->start);
}

// OR this over a row's values, then pass it to `flag_row`.
DNNFL_INLINE u32 nonfinite(float value) { return Tests<Float32>::nonfinite(Float32::word(value)); }

DNNFL_INLINE void flag_row(const MarkJob& job, i64 row, u32 gathered) {
  if (Tests<Float32>::any_nonfinite(gathered)) set_flag(job.flags + row);
}

// An integer that orders as the value does, whether or not the processor flushes denormals.
DNNFL_INLINE int ordinal(float value) {
  const int bits = bit_cast<int>(value);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

DNNFL_INLINE bool beyond(float value, float bound, bool below) {
  return below ? ordinal(value) < ordinal(bound) : ordinal(value) > ordinal(bound);
}

// Which of `count` equal sections of [low, high] holds the value, or -1. High is in the last
// section, unless it is also low.
DNNFL_INLINE int section(double value, double low, double high, double count) {
  const double place = count * (value - low) / (high - low);
  const double above_zero = place > 0 ? place : 0;
  const double clamped = above_zero < count - 1 ? above_zero : count - 1;
  return static_cast<int>((value >= low) & (value <= high) ? clamped : -1);
}

// A score and an index as one number: the greatest has the highest score, then the lowest index.
DNNFL_INLINE i64 ranked(i64 score, i64 index) { return score * 0x100000000 + (0xffffffff - index); }

DNNFL_INLINE i64 score_of(i64 rank) { return rank >> 32; }

DNNFL_INLINE i64 index_of(i64 rank) { return 0xffffffff - (rank & 0xffffffff); }

constexpr i64 kAboveRanks = 0x7fffffffffffffff;
constexpr i64 kBelowRanks = -kAboveRanks - 1;

// The greatest rank below `ceiling` among values[first], values[first + step], ... before
// values[end]. values[0] is neuron `start`.
DNNFL_INLINE i64 next_rank(const float* values, i64 start, i64 first, i64 end, i64 step,
                           i64 ceiling) {
  i64 best = kBelowRanks;
  for (i64 index = first; index < end; index += step) {
    const i64 rank = ranked(ordinal(values[index]), start + index);
    const i64 allowed = rank < ceiling ? rank : kBelowRanks;
    best = allowed > best ? allowed : best;
  }
  return best;
}

// The neuron that has this rank, or -1 once a layer has no more.
DNNFL_INLINE int neuron_of(i64 rank) {
  return rank == kBelowRanks ? -1 : static_cast<int>(index_of(rank));
}

}  // namespace dnnfl
