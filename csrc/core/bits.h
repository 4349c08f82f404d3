// One bit per neuron, and counting those bits.
//
// A row is cut into tiles of 8 planes by 128 lanes, in memory order. A tile packs into one byte per
// lane, whose bit p is the element p * 128 + lane. No bit crosses between vector lanes or GPU
// threads, so packing and counting need only shifts and masks, on any instruction set.
#pragma once

#include "elements.h"

namespace dnnfl {

constexpr int kPlanes = 8;
constexpr int kLanes = 128;
constexpr int kTile = kPlanes * kLanes;
// Rows that a byte counter can take.
constexpr int kByteRows = 255;

DNNFL_INLINE int element_in_tile(int plane, int lane) { return plane * kLanes + lane; }

// Gathers the planes of one cell's lanes, lowest plane first.
template <class Format, class Cell = typename Format::Word>
class Packer {
 public:
  using Test = Tests<Format, Cell>;

  DNNFL_INLINE void push(const Test& test, Cell cell) { bits_ = (bits_ >> 1) | test.active(cell); }

  DNNFL_INLINE u32 byte(int part) const {
    return Test::part(bits_, part) >> (Test::kWidth - kPlanes);
  }

 private:
  Cell bits_ = 0;
};

// One plane of four packed lanes, as four byte counters holding 0 or 1.
DNNFL_INLINE u32 plane_of(u32 lanes, int plane) { return (lanes >> plane) & 0x01010101; }

// Four byte counters as four 16-bit counters.
DNNFL_INLINE u64 widen(u32 bytes) {
  const u64 pairs = (bytes & 0xffff) | (u64{bytes >> 16} << 32);
  return (pairs | pairs << 8) & 0x00ff00ff00ff00ff;
}

}  // namespace dnnfl
