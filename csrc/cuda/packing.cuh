// Packing a bit per element, and counting those bits.
#pragma once

#include "../core/arguments.h"
#include "../core/bits.h"
#include "loads.cuh"
#include "threads.cuh"

namespace dnnfl {

// A task is a tile. A thread packs 16 bytes of each of its planes, in several rows.
template <class Format>
__device__ void pack(const Scan& scan) {
  using Word = typename Format::Word;
  using Wide = Load<Word, true>;
  constexpr int kTileThreads = kLanes / Wide::kElements;
  const i64 task = (i64{blockIdx.x} * kThreads + threadIdx.x) / kTileThreads;
  if (task >= scan.tasks) return;
  const Source& source = scan.sources[source_of(scan, task)];
  const i64 tile = task - source.first_task;
  const int lane = threadIdx.x % kTileThreads * Wide::kElements;
  const i64 left = source.channels * source.positions - tile * kTile;
  const Tests<Format, u32> test(scan.threshold);

  for (i64 row = blockIdx.y; row < scan.rows; row += gridDim.y) {
    const Word* data = row_of<Word>(source, source.data, row) + tile * kTile;
    Packer<Format, u32> packers[Wide::kCells];
    u32 nonfinite = 0;
    const auto push = [&](const Wide& plane) {
#pragma unroll
      for (int cell = 0; cell < Wide::kCells; ++cell) {
        packers[cell].push(test, plane.cells[cell]);
        nonfinite |= test.nonfinite(plane.cells[cell]);
      }
    };
    if (left >= kTile && aligned(data)) {
      Wide planes[kPlanes];
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        planes[plane] = Wide::from(data + element_in_tile(plane, lane));
      }
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) push(planes[plane]);
    } else {
#pragma unroll 1
      for (int plane = 0; plane < kPlanes; ++plane) {
        push(Wide::padded(data, element_in_tile(plane, lane), left));
      }
    }
    u64 bytes = 0;
#pragma unroll
    for (int index = 0; index < Wide::kElements; ++index) {
      bytes |= u64{packers[index / Wide::kParts].byte(index % Wide::kParts)} << (8 * index);
    }
    u8* out = at<u8>(scan.out) + row * scan.out_stride + source.offset + tile * kLanes + lane;
    if constexpr (Wide::kElements == 8) {
      *reinterpret_cast<u64*>(out) = bytes;
    } else {
      *reinterpret_cast<u32*>(out) = static_cast<u32>(bytes);
    }
    if (test.any_nonfinite(nonfinite)) flag_nonfinite(scan, source, row);
  }
}

// A thread counts four lanes of a tile, over all rows.
__device__ inline void count(const Count& job) {
  constexpr int kWords = kLanes / sizeof(u32);
  constexpr int kRun = 128;  // Within kByteRows, and a divisor of the usual batch sizes.
  const i64 word = i64{blockIdx.x} * kThreads + threadIdx.x;
  const i64 stride = job.tiles * kWords;
  if (word >= stride) return;
  u64 totals[2][kPlanes] = {};
  for (i64 start = 0; start < job.rows; start += kRun) {
    const int run = smaller(kRun, job.rows - start);
    u32 counters[2][kPlanes] = {};
#pragma unroll 16
    for (int row = 0; row < run; ++row) {
      const u32 lanes = __ldg(at<const u32>(job.bits) + (start + row) * stride + word);
      const u8 outcome = __ldg(at<const u8>(job.outcomes) + start + row);
      const u32 passed = outcome == 0, failed = outcome == 1;
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        counters[0][plane] += plane_of(lanes, plane) * passed;
        counters[1][plane] += plane_of(lanes, plane) * failed;
      }
    }
#pragma unroll
    for (int index = 0; index < 2 * kPlanes; ++index) {
      totals[index / kPlanes][index % kPlanes] += widen(counters[index / kPlanes][index % kPlanes]);
    }
  }
#pragma unroll
  for (int index = 0; index < 2 * kPlanes; ++index) {
    const i64 tile = index / kPlanes * job.tiles + word / kWords;
    const int element = element_in_tile(index % kPlanes, word % kWords * sizeof(u32));
    // No other thread touches these counters; an atomic add just spares the wait for a load.
    atomicAdd(reinterpret_cast<u64*>(at<u16>(job.staged) + tile * kTile + element),
              totals[index / kPlanes][index % kPlanes]);
  }
}

}  // namespace dnnfl
