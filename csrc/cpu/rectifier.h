// ReLU in place, and its backward pass from one bit per element.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "../core/rectifier.h"
#include "loops.h"

namespace dnnfl {
namespace {

template <class Format, class Word = typename Format::Word>
DNNFL_INLINE void rectify_tile(Format, Word* __restrict tile, u8* __restrict bits) {
  Word lanes[kLanes] = {};
#pragma GCC unroll 1
  for (int plane = 0; plane < kPlanes; ++plane) {
    Word* elements = tile + element_in_tile(plane, 0);
    const Word bit = 1 << plane;
    prefetch(reinterpret_cast<i64>(elements) + kAhead, kLanes * sizeof(Word));
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] |= Rectifier<Format>::open(elements[lane]) ? bit : 0;
      elements[lane] = Rectifier<Format>::rectified(elements[lane]);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = lanes[lane];
}

template <class Format, class Word = typename Format::Word>
DNNFL_INLINE void gate_tile(Format, Word* __restrict tile, const u8* __restrict bits) {
  Word lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = bits[lane];
#pragma GCC unroll 1
  for (int plane = 0; plane < kPlanes; ++plane) {
    Word* elements = tile + element_in_tile(plane, 0);
    prefetch(reinterpret_cast<i64>(elements) + kAhead, kLanes * sizeof(Word));
    for (int lane = 0; lane < kLanes; ++lane) {
      elements[lane] = Rectifier<Format>::gated(elements[lane], lanes[lane], plane);
    }
  }
}

// Calls `rewrite(format, elements, bits)` on every tile; on a padded copy of a short last one.
template <class Rewrite>
void rewrite_tiles(const Gate& job, int threads, Rewrite rewrite) {
  in_parallel(divide_up(job.size, kTile), job.size, threads, [&](i64 begin, i64 end) {
    with_format(job.format, [&](auto format) {
      using Word = typename decltype(format)::Word;
      for (i64 tile = begin; tile < end; ++tile) {
        Word* elements = at<Word>(job.data) + tile * kTile;
        u8* bits = at<u8>(job.bits) + tile * kLanes;
        if (const i64 left = job.size - tile * kTile; left < kTile) {
          Word padded[kTile] = {};
          memcpy(padded, elements, left * sizeof(Word));
          rewrite(format, padded, bits);
          memcpy(elements, padded, left * sizeof(Word));
        } else {
          rewrite(format, elements, bits);
        }
      }
    });
  });
}

void rectify(const Gate& job, int threads) {
  rewrite_tiles(job, threads, [](auto... tile) { rectify_tile(tile...); });
}

void gate(const Gate& job, int threads) {
  rewrite_tiles(job, threads, [](auto... tile) { gate_tile(tile...); });
}

}  // namespace
}  // namespace dnnfl
