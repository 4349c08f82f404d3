// ReLU, and the bit that its backward pass needs.
#pragma once

#include "elements.h"

namespace dnnfl {

template <class Format>
struct Rectifier {
  using Word = typename Format::Word;
  static constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);

  // element > 0, which NaN is not.
  static DNNFL_INLINE bool open(Word element) { return Word(element - 1) < Format::kInfinity; }

  // max(element, 0), keeping NaN of either sign.
  static DNNFL_INLINE Word rectified(Word element) {
    return Word(element - kSign) <= Format::kInfinity ? 0 : element;
  }

  // The element if its plane's bit is set in the packed lane, else 0.
  static DNNFL_INLINE Word gated(Word element, Word lane, int plane) {
    return lane & Word(1 << plane) ? element : 0;
  }
};

}  // namespace dnnfl
