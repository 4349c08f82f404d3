// Packing a bit per element, and counting those bits.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "loops.h"

namespace dnnfl {
namespace {

// Returns whether the tile holds a non-finite element.
template <class Format, class Word = typename Format::Word>
DNNFL_INLINE bool pack_tile(const Tests<Format> test, const Word* __restrict tile,
                            u8* __restrict out) {
  Packer<Format> packers[kLanes];
  Word nonfinite = 0;
  // Unrolled, the planes would be read out of memory order, which is slower.
#pragma GCC unroll 1
  for (int plane = 0; plane < kPlanes; ++plane) {
    const Word* elements = tile + element_in_tile(plane, 0);
    prefetch(reinterpret_cast<i64>(elements) + kAhead, kLanes * sizeof(Word));
    for (int lane = 0; lane < kLanes; ++lane) {
      packers[lane].push(test, elements[lane]);
      nonfinite |= test.nonfinite(elements[lane]);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = packers[lane].byte(0);
  return test.any_nonfinite(nonfinite);
}

template <class Format>
void pack_row(const Scan& scan, const Source& source, i64 row, i64 first, i64 last) {
  using Word = typename Format::Word;
  const Tests<Format> test(scan.threshold);
  const i64 size = source.channels * source.positions;
  const Word* data = row_of<Word>(source, source.data, row);
  u8* out = at<u8>(scan.out) + row * scan.out_stride + source.offset;
  bool nonfinite = false;
  Word padded[kTile];
  for (i64 tile = first; tile < last; ++tile) {
    const Word* elements = data + tile * kTile;
    if (const i64 left = size - tile * kTile; left < kTile) {
      memset(padded, 0, sizeof padded);
      memcpy(padded, elements, left * sizeof(Word));
      elements = padded;
    }
    nonfinite |= pack_tile<Format>(test, elements, out + tile * kLanes);
  }
  if (nonfinite) flag_nonfinite(scan, source, row);
}

void pack(const Scan& scan, int threads) {
  for (i64 index = 0; index < scan.count; ++index) {
    const Source& source = scan.sources[index];
    const i64 tiles = divide_up(source.channels * source.positions, kTile);
    in_parallel(scan.rows * tiles, scan.rows * tiles * kTile, threads, [&](i64 begin, i64 end) {
      for (i64 row = begin / tiles; row * tiles < end; ++row) {
        const i64 first = begin > row * tiles ? begin - row * tiles : 0;
        with_format(scan.format, [&](auto format) {
          pack_row<decltype(format)>(scan, source, row, first, smaller(tiles, end - row * tiles));
        });
      }
    });
  }
}

// Adds one tile of the rows listed into `staged`.
DNNFL_INLINE void count_tile(const u8* const* rows, int row_count, i64 tile,
                             u16* __restrict staged) {
  constexpr int kWords = kLanes / sizeof(u32);
  u32 counters[kPlanes][kWords] = {};
  prefetch(reinterpret_cast<i64>(staged + kTile), kTile * sizeof(u16));
  for (int row = 0; row < row_count; ++row) {
    const u32* lanes = reinterpret_cast<const u32*>(rows[row] + tile * kLanes);
    prefetch(reinterpret_cast<i64>(lanes) + 4 * kLanes, kLanes);
    for (int plane = 0; plane < kPlanes; ++plane) {
#pragma omp simd
      for (int word = 0; word < kWords; ++word) {
        counters[plane][word] += plane_of(lanes[word], plane);
      }
    }
  }
  const u8* bytes = reinterpret_cast<const u8*>(counters);
  for (int element = 0; element < kTile; ++element) staged[element] += bytes[element];
}

void count(const Count& job, int threads) {
  in_parallel(job.tiles, job.rows * job.tiles * kLanes, threads, [&](i64 begin, i64 end) {
    for (int outcome = 0; outcome < 2; ++outcome) {
      u16* staged = at<u16>(job.staged) + outcome * job.tiles * kTile;
      for (i64 row = 0; row < job.rows;) {
        const u8* rows[kByteRows];
        int taken = 0;
        for (; row < job.rows && taken < kByteRows; ++row) {
          if (at<const u8>(job.outcomes)[row] == outcome) {
            rows[taken++] = at<const u8>(job.bits) + row * job.tiles * kLanes;
          }
        }
        for (i64 tile = begin; taken && tile < end; ++tile) {
          count_tile(rows, taken, tile, staged + tile * kTile);
        }
      }
    }
  });
}

}  // namespace
}  // namespace dnnfl
