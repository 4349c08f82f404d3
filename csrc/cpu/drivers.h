// The CPU kernels of one instruction set.
#pragma once

#include "../core/arguments.h"

namespace dnnfl {

// X(name, arguments) for every kernel.
// clang-format off
#define DNNFL_CPU_KERNELS(X)                                                   \
  X(pack, Scan) X(count, Count) X(score, Score)                                \
  X(hits, Scan) X(sums, Scan) X(moments, Scan)                                 \
  X(spread, Winograd) X(gather, Winograd) X(pool, Pool)                        \
  X(convolve, Convolution) X(depthwise, Depthwise) X(attend, Attention)        \
  X(convolve_directly, Direct) X(rectify, Gate) X(gate, Gate)                  \
  X(exceed, MarkJob) X(sections, MarkJob) X(top, MarkJob) X(cover, Cover) X(greedy, Cover)
// clang-format on

struct Drivers {
#define DNNFL_FIELD(name, Arguments) void (*name)(const Arguments&, int threads);
  DNNFL_CPU_KERNELS(DNNFL_FIELD)
};

// drivers.cpp defines one of these each time it is compiled.
extern const Drivers portable_drivers, avx2_drivers, avx512_drivers, neon_drivers;

}  // namespace dnnfl
