// From marks to the covered set: in order, or greedily.
#pragma once

#include "../core/cover.h"
#include "loops.h"

namespace dnnfl {
namespace {

// Columns of marks whose items stay in cache while every row passes them.
constexpr int kColumns = 16 * kWordBits;
// With more open columns than this, it is quicker to test a whole group.
constexpr int kDense = 16;

template <class Action>
DNNFL_INLINE void with_form(i64 code, Action action) {
  if (code == 0) {
    action(AsBits{});
  } else if (code == 1) {
    action(AsSections{});
  } else {
    action(AsIds{});
  }
}

struct Added {
  i64 items, fresh;
};

template <class Form>
DNNFL_INLINE Added add(const Cover job, i64 row, i64 first, i64 last) {
  Added added = {};
  for (i64 column = first; column < last; ++column) {
    const Items items = items_at<Form>(job, row, column);
    u64& word = at<u64>(job.covered)[items.word];
    added.items += ones(items.bits);
    added.fresh += ones(items.bits & ~word);
    word |= items.bits;
  }
  return added;
}

// Threads divide the strips of columns, whose items begin at whole words.
void cover(const Cover& job, int threads) {
  const i64 strip = columns_overlap(job) ? job.columns : kColumns;
  const i64 strips = divide_up(job.columns, strip);
  in_parallel(strips, job.rows * job.columns, threads, [&](i64 begin, i64 end) {
    with_form(job.form, [&](auto form) {
      for (i64 first = begin * strip; first < end * strip; first += strip) {
        for (i64 row = 0; row < job.rows; ++row) {
          const Added added =
              add<decltype(form)>(job, row, first, smaller(first + strip, job.columns));
          __atomic_fetch_add(at<i64>(job.totals) + row, added.items, __ATOMIC_RELAXED);
          __atomic_fetch_add(at<i64>(job.gains) + row, added.fresh, __ATOMIC_RELAXED);
        }
      }
    });
  });
}

// `gain` for a whole group of marks that each name one item, in loops that vectorize.
template <class Form>
DNNFL_INLINE i64 dense_gain(const Cover& job, i64 row, i64 group) {
  u64 words[kWordBits], bits[kWordBits];
  u8 fresh[kWordBits];
  for (int bit = 0; bit < kWordBits; ++bit) {
    const Items items = items_at<Form>(job, row, group * kWordBits + bit);
    words[bit] = items.word;
    bits[bit] = items.bits;
  }
#pragma GCC unroll 8
  for (u64& word : words) word = at<const u64>(job.covered)[word];
  for (int bit = 0; bit < kWordBits; ++bit) fresh[bit] = (bits[bit] & ~words[bit]) != 0;
  return ones(open_columns(job, row, group) = as_word(fresh));
}

// Adds the leaders' gains in the groups [begin, end) to `gains`.
template <class Form>
void count_leaders(const Cover job, const i64* rows, i64 begin, i64 end, i64* gains) {
  constexpr int kGroupBytes = kWordBits * sizeof(typename Form::Mark);
  const i64 whole_groups = job.form ? job.columns / kWordBits : 0;
  i64 totals[kLeaders] = {};
  for (i64 group = begin; group < end; ++group) {
    for (int place = 0; place < kLeaders; ++place) {
      const i64 row = rows[place];
      if (row < 0 || !open_columns(job, row, group)) continue;
      const i64 ahead = row * job.columns + (group + 8) * kWordBits;
      prefetch(job.marks + ahead * sizeof(typename Form::Mark), kGroupBytes);
      const bool dense = group < whole_groups && ones(open_columns(job, row, group)) > kDense;
      totals[place] += dense ? dense_gain<Form>(job, row, group) : gain<Form>(job, row, group);
    }
  }
  for (int place = 0; place < kLeaders; ++place) {
    __atomic_fetch_add(gains + place, totals[place], __ATOMIC_RELAXED);
  }
}

void greedy(const Cover& job, int threads) {
  with_form(job.form, [&](auto form) {
    using Form = decltype(form);
    Candidates candidates(job);
    for (i64 step = 0; step < job.steps && candidates.leader(0) >= 0; ++step) {
      i64 rows[kLeaders], gains[kLeaders] = {};
      for (int place = 0; place < kLeaders; ++place) rows[place] = candidates.leader(place);
      in_parallel(divide_up(job.columns, kWordBits), kLeaders * job.columns, threads,
                  [&](i64 begin, i64 end) { count_leaders<Form>(job, rows, begin, end, gains); });
      if (const i64 row = candidates.offer(gains); row >= 0) add<Form>(job, row, 0, job.columns);
    }
  });
}

}  // namespace
}  // namespace dnnfl
