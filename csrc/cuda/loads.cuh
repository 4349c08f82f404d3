// Reading elements 16 bytes at a time.
#pragma once

#include "../core/platform.h"

namespace dnnfl {

// What one thread loads at once: 16 bytes, or a single element where alignment forbids that.
template <class Word, bool kWide>
struct Load {
  static constexpr int kCells = kWide ? 4 : 1;
  static constexpr int kParts = kWide ? sizeof(u32) / sizeof(Word) : 1;
  static constexpr int kElements = kCells * kParts;
  u32 cells[kCells];

  static __device__ Load from(const Word* address) {
    if constexpr (kWide) {
      return bit_cast<Load>(__ldg(reinterpret_cast<const uint4*>(address)));
    } else {
      return {{__ldg(address)}};
    }
  }

  // The elements [start, size) that fit, at any alignment, and zeros after them.
  static __device__ Load padded(const Word* data, i64 start, i64 size) {
    Load load = {};
#pragma unroll
    for (int index = 0; index < kElements; ++index) {
      const u32 word = start + index < size ? __ldg(data + start + index) : 0;
      load.cells[index / kParts] |= word << (index % kParts * 16);
    }
    return load;
  }
};

__device__ inline bool aligned(const void* address) {
  return reinterpret_cast<u64>(address) % sizeof(uint4) == 0;
}

}  // namespace dnnfl
