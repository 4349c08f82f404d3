// The list of CUDA kernels, for nvcc and for NVRTC. The headers put threads and memory access
// around csrc/core.
#include "convolution.cuh"
#include "coverage.cuh"
#include "packing.cuh"
#include "pooling.cuh"
#include "rectifier.cuh"
#include "scores.cuh"
#include "sums.cuh"

// X(name, arguments, driver) for every kernel.
// clang-format off
#define DNNFL_FOR_FORMAT(X, suffix, Format)                 \
  X(pool_##suffix, Pool, pool<Format>)                      \
  X(rectify_##suffix, Gate, rectify<Format>)                \
  X(gate_##suffix, Gate, gate<Format>)                      \
  X(pack_##suffix, Scan, pack<Format>)                      \
  X(hits_##suffix, Scan, (sum_channels<Hits<Format, u32>>)) \
  X(sums_##suffix, Scan, (sum_channels<Sums<Format, u32>>)) \
  X(moments_##suffix, Scan, (sum_channels<Moments<Format, u32>>))
#define DNNFL_FOR_16_BITS(X, suffix, Format) \
  X(convolve_##suffix, BitConvolution, bit_convolution::convolve<Format>)
#define DNNFL_FOR_FORM(X, suffix, Form) \
  X(cover_##suffix, Cover, cover<Form>) \
  X(greedy_##suffix, Cover, greedy<Form>)
#define DNNFL_KERNELS(X)                  \
  DNNFL_FOR_FORMAT(X, float32, Float32)   \
  DNNFL_FOR_FORMAT(X, float16, Float16)   \
  DNNFL_FOR_FORMAT(X, bfloat16, BFloat16) \
  DNNFL_FOR_16_BITS(X, float16, Float16)  \
  DNNFL_FOR_16_BITS(X, bfloat16, BFloat16) \
  DNNFL_FOR_FORM(X, bits, AsBits)         \
  DNNFL_FOR_FORM(X, sections, AsSections) \
  DNNFL_FOR_FORM(X, ids, AsIds)           \
  X(exceed, MarkJob, exceed)                \
  X(sections, MarkJob, sections)            \
  X(top, MarkJob, top)                      \
  X(count, Count, count)                  \
  X(score, Score, score_spans)
// clang-format on

#define DNNFL_DEFINE(name, Arguments, driver)                      \
  extern "C" __global__ void __launch_bounds__(dnnfl::kThreads)    \
      dnnfl_##name(const __grid_constant__ dnnfl::Arguments job) { \
    using namespace dnnfl;                                         \
    driver(job);                                                   \
  }
DNNFL_KERNELS(DNNFL_DEFINE)
