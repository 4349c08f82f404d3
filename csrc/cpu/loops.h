// Threads and prefetching for the CPU drivers.
#pragma once

#include "../core/platform.h"

namespace dnnfl {
// Unnamed, so that each instruction set keeps its own copy.
namespace {

constexpr int kCacheLine = 64;
// Hardware prefetchers stop at each page's end, so scans ask for the bytes at this distance.
constexpr int kAhead = 8192;
// Below this many elements, waking a second thread costs more than it saves.
constexpr i64 kParallelElements = 1 << 15;

// Splits [0, tasks) into one run of neighbours per thread.
template <class Body>
void in_parallel(i64 tasks, i64 elements, int threads, Body body) {
  const int parts = elements < kParallelElements ? 1 : threads;
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    body(tasks * part / parts, tasks * (part + 1) / parts);
  }
}

// Takes an integer, since the address may lie past the end of the array. `kLocality` is 3 for the
// first-level cache and 2 for the second.
template <int kLocality = 3>
DNNFL_INLINE void prefetch(i64 address, int bytes) {
  for (int line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(at<const char>(address + line), 0, kLocality);
  }
}

// 64 bytes that are each 0 or 1, as bits.
DNNFL_INLINE u64 as_word(const u8* answers) {
  u64 word = 0;
  for (int start = 0; start < 64; start += 8) {
    u64 eight;
    memcpy(&eight, answers + start, sizeof eight);
    // The product gathers the lowest bit of each byte in its highest byte.
    word |= eight * 0x0102040810204080 >> 56 << start;
  }
  return word;
}

}  // namespace
}  // namespace dnnfl
