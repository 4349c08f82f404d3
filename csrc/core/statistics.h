// What can be summed over the positions of a channel. A statistic gives each element's terms; the
// drivers add short runs of them as `Total`, and the runs as double.
#pragma once

#include "elements.h"

namespace dnnfl {

// The number of active positions.
template <class Format, class Cell = typename Format::Word>
struct Hits {
  using Test = Tests<Format, Cell>;
  using Total = u32;
  static constexpr int kTerms = 1;
  Test test;

  DNNFL_INLINE explicit Hits(i64 threshold) : test(threshold) {}

  DNNFL_INLINE Total term(int, Cell x, Cell, int part) const {
    return Test::part(test.active(x), part) >> (Test::kWidth - 1);
  }
};

// The sum of x, and the sum of x * y: a second moment when y is x.
template <class Format, class Cell = typename Format::Word>
struct Moments {
  using Test = Tests<Format, Cell>;
  using Total = float;
  static constexpr int kTerms = 2;

  DNNFL_INLINE explicit Moments(i64) {}

  DNNFL_INLINE Total term(int index, Cell x, Cell y, int part) const {
    const float value = Format::value(Test::part(x, part));
    return index == 0 ? value : value * Format::value(Test::part(y, part));
  }
};

// The sum of x alone.
template <class Format, class Cell = typename Format::Word>
struct Sums : Moments<Format, Cell> {
  static constexpr int kTerms = 1;

  DNNFL_INLINE explicit Sums(i64 threshold) : Moments<Format, Cell>(threshold) {}
};

}  // namespace dnnfl
