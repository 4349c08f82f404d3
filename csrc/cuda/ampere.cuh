// Instructions on 16-bit floats that need Ampere or later. For an earlier chip they compile to
// nothing, which kernels/bit_convolution.py detects.
#pragma once

#include "../core/elements.h"

#if __CUDA_ARCH__ >= 800
#define DNNFL_FOR_TYPE(instruction)                        \
  if constexpr (Format::kInfinity == Float16::kInfinity) { \
    instruction("f16");                                    \
  } else {                                                 \
    instruction("bf16");                                   \
  }
#else
#define DNNFL_FOR_TYPE(instruction)
#endif

namespace dnnfl {

// sums += left * right, where a warp holds a 16 x 16 and a 16 x 8 matrix. With g = lane / 4 and
// t = lane % 4, a lane has these pairs of elements:
//   left:  (g, 2t..), (g + 8, 2t..), (g, 2t + 8..), (g + 8, 2t + 8..)
//   right: (2t.., g), (2t + 8.., g)
//   sums:  (g, 2t..), (g + 8, 2t..)
template <class Format>
__device__ void multiply_fragments(float (&sums)[4], const u32 (&left)[4], const u32 (&right)[2]) {
#define DNNFL_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])             \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), \
                 "r"(right[1]))
  DNNFL_FOR_TYPE(DNNFL_MMA)
}

// Two elements as a cell, with a ReLU that keeps NaN if `relu`.
template <class Format>
__device__ u32 round_pair(float low, float high, bool relu) {
  u32 cell = 0;
#define DNNFL_ROUND(type)                                                             \
  if (relu) {                                                                         \
    asm("cvt.rn.relu." type "x2.f32 %0, %1, %2;" : "=r"(cell) : "f"(high), "f"(low)); \
  } else {                                                                            \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(cell) : "f"(high), "f"(low));      \
  }
  DNNFL_FOR_TYPE(DNNFL_ROUND)
  return cell;
}

// Starts to load the cache line at `address`.
__device__ inline void prefetch_line([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace dnnfl
