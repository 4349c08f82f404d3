// One register of floats on each instruction set.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../core/platform.h"

namespace dnnfl {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
typedef float Floats __attribute__((vector_size(kWidth * sizeof(float)), aligned(4), may_alias));
typedef u32 Words __attribute__((vector_size(kWidth * sizeof(float))));

DNNFL_INLINE Floats load(const float* from) { return *reinterpret_cast<const Floats*>(from); }

DNNFL_INLINE void store(float* to, Floats values) { *reinterpret_cast<Floats*>(to) = values; }

DNNFL_INLINE Floats broadcast(float value) { return value - Floats{}; }

// a * b + c. The build disables contraction, so the fused instruction must be named.
DNNFL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Keeps a computation in program order. GCC would defer it to its use, which makes unrolled loops
// spill, and undoes the interleaving of independent chains.
DNNFL_INLINE Floats pin_order(Floats values) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(values));
#endif
  return values;
}

DNNFL_INLINE void accumulate_product(Floats& sum, Floats a, Floats b) {
  sum = pin_order(multiply_add(a, b, sum));
}

// Both return NaN where `values` is NaN, as x86's instructions do for their second operand.
DNNFL_INLINE Floats clamp_below(Floats values, float low) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_max_ps(broadcast(low), values);
#else
  return values < low ? broadcast(low) : values;
#endif
}

DNNFL_INLINE Floats clamp_above(Floats values, float high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_min_ps(broadcast(high), values);
#else
  return values > high ? broadcast(high) : values;
#endif
}

}  // namespace
}  // namespace dnnfl
