// The arguments of every kernel, on every back end. Each field is 64 bits, so that Python passes a
// flat array; dnnfl_fast/kernels/arguments.py mirrors this file and validates what goes into it.
#pragma once

#include "platform.h"

namespace dnnfl {

// One batch of one site: rows that are dense in memory, `row_stride` elements apart.
struct Source {
  i64 data;
  i64 other;  // The second factor of a product, laid out like `data`.
  i64 row_stride;
  i64 channels;
  i64 positions;
  i64 interleaved;  // Whether channels vary fastest (channels-last).
  i64 offset;       // Where this site starts in a row of the output, in output elements.
  i64 site;         // Its column in the non-finite flags.
  i64 first_task;   // Tasks in a row of all earlier sources.
};

// CUDA passes at most 4 KiB to a kernel.
constexpr int kMaxSources = 48;

// One read of several sites that share an element format.
struct Scan {
  i64 rows;
  i64 format;
  i64 threshold;  // Its bit pattern in that format.
  i64 tasks;
  i64 out;
  i64 out_stride;
  i64 plane_stride;  // From the sums to the products in the output of `moments`.
  i64 flags;         // u8, rows x sites.
  i64 flag_stride;
  i64 count;
  Source sources[kMaxSources];
};

// Adds packed rows into 16-bit counters, one set for passing rows and one for failing rows.
struct Count {
  i64 bits;  // u8, rows x tiles x kLanes.
  i64 rows;
  i64 tiles;
  i64 outcomes;  // u8 per row: 0 passed, 1 failed, anything else is left out.
  i64 staged;    // u16, 2 x tiles x kTile.
};

// At most kTile neurons of one site.
struct Span {
  i64 start;
  i64 length;
  i64 passed;
  i64 failed;
  i64 destination;  // Where its scores go.
};

struct Score {
  i64 ep;  // i64 per neuron.
  i64 ef;
  i64 spans;
  i64 span_count;
  i64 formulas;  // A bit per formula; the outputs have a row for each bit set, lowest first.
  i64 scores;    // double, or null.
  i64 score_stride;
  i64 peaks;  // double per span: its highest score.
  i64 ties;   // i64 per span: how many of its neurons have that score.
};

// Some 4 x 4 output patches of a 3 x 3 convolution. Images are float32 and channels-last, with
// channels in multiples of 16.
struct Winograd {
  i64 input;
  i64 height;
  i64 width;
  i64 channels;
  i64 padding_y;
  i64 padding_x;
  i64 output;
  i64 out_channels;
  i64 bias;      // Or null.
  i64 residual;  // Laid out like the output, or null.
  i64 relu;
  i64 first;
  i64 patches;
  i64 transformed;  // patches x 36 x channels, or x out_channels once multiplied.
};

// output = activation(convolution(input * scale) + bias + residual): float32, channels-last.
struct Convolution {
  i64 input;
  i64 output;
  i64 weights;   // Each group's output channels in zero-padded panels; see cpu/tiles.h.
  i64 bias;      // Padded likewise, or null.
  i64 residual;  // Laid out like the output, or null.
  i64 scale;     // images x channels, or null; only for a pointwise layer without groups.
  i64 activation;
  i64 images;
  i64 height;
  i64 width;
  i64 channels;
  i64 out_height;
  i64 out_width;
  i64 out_channels;
  i64 groups;
  i64 filter_height;
  i64 filter_width;
  i64 stride_y;
  i64 stride_x;
  i64 padding_y;
  i64 padding_x;
  i64 dilation_y;
  i64 dilation_x;
  i64 may_skip_zeros;  // Whether the weights are known to be finite.
};

// A depthwise convolution, whose channels form one group of panels.
struct Depthwise {
  Convolution layer;
  i64 means;  // images x channels, or null: receives the output's means over its pixels.
  // A pointwise layer that computes the input of `layer` from `layer.input`, unless its weights are
  // null. It has no groups, residual or scale.
  i64 expansion_weights;
  i64 expansion_bias;
  i64 expansion_activation;
  i64 expansion_depth;  // The channels of `layer.input`.
};

// A convolution without a scale, whose input may have a plane for each channel.
struct Direct {
  Convolution layer;
  i64 is_planar;
  i64 means;  // As in `Depthwise`.
};

// A convolution of 16-bit floats on a GPU, which also writes a bit per output. `layer` has a
// bias, no groups or scale, and the identity or a ReLU as its activation.
struct BitConvolution {
  Convolution layer;
  i64 format;
  i64 threshold;  // Its bit pattern in that format.
  i64 bits;       // Per image, bit i of byte j for the output 8 * j + i in memory order.
  i64 bit_stride;
  i64 flags;  // u8 per image, set where an output is not finite.
  i64 flag_stride;
};

// float32, rows x heads x tokens x depth, with a stride of 1 in the depth.
struct Heads {
  i64 data;
  i64 row_stride;
  i64 head_stride;
  i64 token_stride;
};

// output = softmax(query * transposed key * scale) * value.
struct Attention {
  Heads query;
  Heads key;
  Heads value;
  i64 output;  // rows x queries x heads x depth.
  i64 scale;   // The bit pattern of a double.
  i64 rows;
  i64 head_count;
  i64 query_count;
  i64 key_count;
  i64 depth;
};

// Max or average pooling of channels-last images whose pixels are a multiple of 16 bytes.
struct Pool {
  i64 format;
  i64 input;
  i64 output;
  i64 rows;
  i64 loads;  // Of 16 bytes, in a pixel.
  i64 height;
  i64 width;
  i64 out_height;
  i64 out_width;
  i64 size;
  i64 stride;
  i64 padding;
  i64 average;  // The padding counts as zeros.
};

// A dense tensor, rewritten in place, and a bit for each of its elements.
struct Gate {
  i64 format;
  i64 data;
  i64 size;
  i64 bits;  // u8, tiles x kLanes.
};

// One layer's values, read in place.
struct Layer {
  i64 start;  // Its first neuron among those of all layers.
  i64 data;   // float, a row per input.
  i64 row_stride;
};

// Neurons' values, to be turned into marks.
struct MarkJob {
  i64 table;  // A Layer for each layer, and one more whose start is the number of neurons.
  i64 layers;
  i64 rows;
  i64 neurons;
  i64 flags;  // u8 per row, set where a value is not finite.
  i64 out;
  i64 out_stride;
  i64 low;  // float per neuron, or null.
  i64 high;
  i64 number;  // Of sections, or of top neurons in each layer.
};

// Rows of marks, and the set of items that they cover; see cover.h.
struct Cover {
  i64 form;  // 0 bits, 1 sections, 2 ids.
  i64 marks;
  i64 rows;
  i64 columns;
  i64 stride;
  i64 covered;
  i64 words;
  // For `cover`, i64 per row and zero at first: its items, and those that were new.
  i64 totals;
  i64 gains;
  // For `greedy`, which goes on from where the last call stopped.
  i64 heap;   // i64 per row.
  i64 open;   // u64, a bit per row and column: whether it may still add an item.
  i64 picks;  // i64: how many rows were picked, then each one ranked by its gain.
  i64 steps;  // The most times to count the leaders in this call.
};

// The source that owns a task.
DNNFL_INLINE int source_of(const Scan& scan, i64 task) {
  int low = 0;
  int high = static_cast<int>(scan.count) - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (scan.sources[middle].first_task <= task) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The address of a row of `data` or `other`.
template <class Word>
DNNFL_INLINE const Word* row_of(const Source& source, i64 address, i64 row) {
  return at<const Word>(address) + row * source.row_stride;
}

// Several threads may set one flag.
DNNFL_INLINE void set_flag(i64 address) {
#if defined(__CUDACC__)
  *at<u8>(address) = 1;
#else
  __atomic_store_n(at<u8>(address), 1, __ATOMIC_RELAXED);
#endif
}

DNNFL_INLINE void flag_nonfinite(const Scan& scan, const Source& source, i64 row) {
  set_flag(scan.flags + row * scan.flag_stride + source.site);
}

}  // namespace dnnfl
