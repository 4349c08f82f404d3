// Sets of coverage items, and the greedy choice of inputs that covers them.
//
// The covered set has a bit per item: item i is bit i % 64 of word i / 64. An input's own items are
// a row of marks, in whichever of three forms is smallest.
#pragma once

#include "arguments.h"
#include "criteria.h"

namespace dnnfl {

constexpr int kWordBits = 64;

// Some items within one word of the covered set.
struct Items {
  i64 word;
  u64 bits;
};

DNNFL_INLINE int ones(u64 bits) {
#if defined(__CUDA_ARCH__)
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

DNNFL_INLINE int lowest_one(u64 bits) {
#if defined(__CUDA_ARCH__)
  return __ffsll(bits) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

// A row laid out like the covered set.
struct AsBits {
  using Mark = u64;
  static DNNFL_INLINE Items items(Mark mark, i64 column, i64) { return {column, mark}; }
};

// Each mark names the item column * stride + mark, or none if it is negative.
template <class Integer>
struct AsNumbers {
  using Mark = Integer;
  static DNNFL_INLINE Items items(Mark mark, i64 column, i64 stride) {
    const u64 item = column * stride + (mark < 0 ? 0 : mark);
    return {static_cast<i64>(item / kWordBits), u64{mark >= 0} << item % kWordBits};
  }
};

using AsSections = AsNumbers<short>;
using AsIds = AsNumbers<int>;

// Whether any column may name any item. Otherwise each item belongs to one column.
DNNFL_INLINE bool columns_overlap(const Cover& job) { return job.form == 2; }

template <class Form>
DNNFL_INLINE Items items_at(const Cover& job, i64 row, i64 column) {
  const auto mark = at<const typename Form::Mark>(job.marks)[row * job.columns + column];
  return Form::items(mark, column, job.stride);
}

// Each row has a bit per column, which stays set while that column may still add an item.
DNNFL_INLINE u64& open_columns(const Cover& job, i64 row, i64 group) {
  return at<u64>(job.open)[row * divide_up(job.columns, kWordBits) + group];
}

// Counts a row's uncovered items in one group of 64 columns, and closes those that have none.
template <class Form>
DNNFL_INLINE i64 gain(const Cover& job, i64 row, i64 group) {
  u64 kept = open_columns(job, row, group);
  i64 total = 0;
  for (u64 rest = kept; rest; rest &= rest - 1) {
    const int bit = lowest_one(rest);
    const Items items = items_at<Form>(job, row, group * kWordBits + bit);
    const u64 fresh = items.bits & ~at<const u64>(job.covered)[items.word];
    total += ones(fresh);
    kept ^= u64{fresh == 0} << bit;
  }
  open_columns(job, row, group) = kept;
  return total;
}

// Rows that are counted together, and so share their reads of the covered set.
constexpr int kLeaders = 8;

// Minoux's lazy greedy algorithm. Gains only fall, so a heap holds each row's last known gain, and
// only the leaders, the rows at its top, are counted again.
class Candidates {
 public:
  DNNFL_INLINE explicit Candidates(const Cover& job)
      : heap_(at<i64>(job.heap)), size_(job.rows), picks_(at<i64>(job.picks)) {}

  // A leader's row, or -1 if it is known to add nothing. When the first is -1, all rows are.
  DNNFL_INLINE i64 leader(int place) const {
    return place < size_ && score_of(heap_[place]) ? index_of(heap_[place]) : -1;
  }

  // Takes the leaders' present gains. If one is the best of all, picks it and returns its row.
  DNNFL_INLINE i64 offer(const i64* gains) {
    i64 best = 0;
    for (int place = kLeaders - 1; place >= 0; --place) {
      if (leader(place) < 0) continue;
      const i64 rank = ranked(gains[place], leader(place));
      best = rank > best ? rank : best;
      sink(place, rank);
    }
    if (heap_[0] != best || !score_of(best)) return -1;
    const i64 count = ++picks_[0];
    picks_[count] = best;
    sink(0, 0);
    return index_of(best);
  }

 private:
  // Sifts a rank down from a heap index, leaving all earlier indices unchanged.
  DNNFL_INLINE void sink(i64 place, i64 rank) {
    for (i64 child = 2 * place + 1; child < size_; child = 2 * place + 1) {
      child += child + 1 < size_ && heap_[child + 1] > heap_[child];
      if (heap_[child] <= rank) break;
      heap_[place] = heap_[child];
      place = child;
    }
    heap_[place] = rank;
  }

  i64* heap_;
  i64 size_;
  i64* picks_;
};

}  // namespace dnnfl
