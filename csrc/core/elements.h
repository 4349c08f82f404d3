// Floating-point elements, read as integers. Comparing bit patterns needs no 16-bit float support
// and gives the same answer whether or not the processor flushes denormals.
#pragma once

#include "platform.h"

namespace dnnfl {

struct Float32 {
  using Word = u32;
  static constexpr Word kInfinity = 0x7f800000;
  static DNNFL_INLINE float value(Word word) { return bit_cast<float>(word); }
  static DNNFL_INLINE Word word(float value) { return bit_cast<Word>(value); }
};

struct BFloat16 {
  using Word = u16;
  static constexpr Word kInfinity = 0x7f80;
  static DNNFL_INLINE float value(Word word) { return bit_cast<float>(u32{word} << 16); }
  static DNNFL_INLINE Word word(float value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Word = u16;
  static constexpr Word kInfinity = 0x7c00;
  // On the host, meaningful for finite elements only; the others are flagged and their rows left
  // out.
  static DNNFL_INLINE float value(Word word) {
#if defined(__CUDA_ARCH__)
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(word));
    return result;
#else
    const int magnitude = word & 0x7fff;
    const u32 normal = (static_cast<u32>(magnitude) << 13) + ((127 - 15) << 23);
    const u32 denormal = bit_cast<u32>(static_cast<float>(magnitude) * 0x1p-24f);
    return bit_cast<float>((magnitude < 0x400 ? denormal : normal) | (u32{word} >> 15 << 31));
#endif
  }
#if defined(__CUDACC__)
  static __device__ Word word(float value) {
    Word result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
  }
#endif
};

// Calls `action` with an instance of the format that has this code.
template <class Action>
DNNFL_INLINE void with_format(i64 code, Action action) {
  if (code == 0) {
    action(Float32{});
  } else if (code == 1) {
    action(Float16{});
  } else {
    action(BFloat16{});
  }
}

// Tests on a cell: an integer that holds one element or, on a GPU, two 16-bit ones side by side.
// Each answer is left in the element's sign bit.
template <class Format, class Cell = typename Format::Word>
class Tests {
 public:
  using Word = typename Format::Word;
  static constexpr int kWidth = 8 * sizeof(Word);
  static constexpr int kParts = sizeof(Cell) / sizeof(Word);

  // Adding a bias to a magnitude carries into the sign bit exactly when the magnitude is past the
  // threshold's, and never into the neighbouring element.
  DNNFL_INLINE explicit Tests(i64 threshold) {
    const bool negative = threshold & kSign;
    const Word magnitude = threshold & (kSign - 1);
    bias_ = kOnes * (negative ? kSign - magnitude : kSign - 1 - magnitude);
    flip_ = negative ? 0 : kSigns;
    invert_ = negative ? kSigns : 0;
  }

  // element > threshold
  DNNFL_INLINE Cell active(Cell cell) const {
    return (((cell & kMagnitudes) + bias_) & (cell ^ flip_) & kSigns) ^ invert_;
  }

  // OR this over many cells, then ask `any_nonfinite`.
  static DNNFL_INLINE Cell nonfinite(Cell cell) {
    return (cell & kMagnitudes) + kOnes * (kSign - Format::kInfinity);
  }

  static DNNFL_INLINE bool any_nonfinite(Cell gathered) { return gathered & kSigns; }

  static DNNFL_INLINE Word part(Cell cell, int index) { return cell >> (index * kWidth); }

 private:
  static constexpr Word kSign = Word{1} << (kWidth - 1);
  static constexpr Cell kOnes = kParts == 2 ? static_cast<Cell>(0x00010001) : 1;
  static constexpr Cell kSigns = kOnes * kSign;
  static constexpr Cell kMagnitudes = kSigns - kOnes;

  Cell bias_;
  Cell flip_;
  Cell invert_;
};

}  // namespace dnnfl
