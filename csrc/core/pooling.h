// Max and average pooling of one channel over one window.
#pragma once

#include "elements.h"

namespace dnnfl {

DNNFL_INLINE float empty_window(bool average) {
  return average ? 0 : -Float32::value(Float32::kInfinity);
}

// A maximum keeps NaN, as torch's does.
DNNFL_INLINE float pooled(bool average, float total, float value) {
  return average ? total + value : (value > total) | (value != value) ? value : total;
}

// What to multiply a whole window's total by.
DNNFL_INLINE float window_scale(bool average, int size) {
  return average ? 1.0f / (size * size) : 1.0f;
}

}  // namespace dnnfl
