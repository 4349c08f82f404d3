// What lets csrc/core compile for the host, with nvcc and with NVRTC, which has no standard
// headers.
#pragma once

#if defined(__CUDACC__)
#define DNNFL_INLINE __host__ __device__ __forceinline__
#else
#include <math.h>
#include <string.h>
// Forced, because the CPU drivers are compiled once per instruction set: the linker would keep one
// out-of-line copy for all of them, and it might be the one that this processor cannot run.
#define DNNFL_INLINE inline __attribute__((always_inline))
#endif

namespace dnnfl {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class To, class From>
DNNFL_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DNNFL_INLINE T* at(i64 address) {
  return reinterpret_cast<T*>(address);
}

DNNFL_INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

DNNFL_INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

}  // namespace dnnfl
