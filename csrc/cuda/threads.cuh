// Every kernel runs in blocks of kThreads; dnnfl_fast/kernels/cuda.py chooses the grids.
#pragma once

#include "../core/platform.h"

namespace dnnfl {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr u32 kWholeWarp = 0xffffffff;

// This thread's index in a row of the grid.
__device__ inline i64 thread_in_row() { return i64{blockIdx.x} * kThreads + threadIdx.x; }

}  // namespace dnnfl
