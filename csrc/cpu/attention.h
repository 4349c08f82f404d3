// Scaled dot-product attention without a mask. One tile of queries at a time passes through both
// matrix products and the softmax, so its scores never leave the first-level cache.
#pragma once

#include <memory>

#include "../core/arguments.h"
#include "balancing.h"
#include "tiles.h"

namespace dnnfl {
namespace {
namespace attention {

DNNFL_INLINE const float* get_token(const Heads& heads, i64 row, i64 head, i64 token) {
  return at<const float>(heads.data) + row * heads.row_stride + head * heads.head_stride +
         token * heads.token_stride;
}

// Replaces `size` scores, in whole bundles, by e ** (score - their maximum), and returns the sum.
DNNFL_INLINE float exponentiate_scores(float* scores, i64 size) {
  Floats maxima = broadcast(-INFINITY), sums = {};
  for (i64 index = 0; index < size; index += kWidth) {
    const Floats values = load(scores + index);
    maxima = values > maxima ? values : maxima;
  }
  float maximum = -INFINITY, sum = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    maximum = maxima[lane] > maximum ? maxima[lane] : maximum;
  }
  for (i64 index = 0; index < size; index += kBundleFloats) {
    const Bundle shifted =
        map_vectors([=](Floats v) { return v - maximum; }, load_bundle(scores + index));
    const Bundle powers = compute_exp(shifted, 1, 0);
    store_bundle(scores + index, powers);
    sums += (powers.vectors[0] + powers.vectors[1]) + (powers.vectors[2] + powers.vectors[3]);
  }
  for (int lane = 0; lane < kWidth; ++lane) sum += sums[lane];
  return sum;
}

// A task is a tile of queries, counted by row, then by head.
void attend_tiles(const Attention job, TaskQueue queue) {
  const i64 depth = job.depth, key_count = job.key_count;
  const i64 tile_count = divide_up(job.query_count, kTileRows);
  const i64 key_panels = divide_up(key_count, kPanel), value_panels = divide_up(depth, kPanel);
  const i64 score_stride = divide_up(key_panels * kPanel, kBundleFloats) * kBundleFloats;
  const std::unique_ptr<PanelRow[]> keys(new PanelRow[key_panels * depth]());
  const std::unique_ptr<PanelRow[]> values(new PanelRow[value_panels * key_count]());
  const std::unique_ptr<PanelRow[]> buffer(new PanelRow[kTileRows * score_stride / kPanel]);
  float* scores = reinterpret_cast<float*>(buffer.get());
  const float scale = bit_cast<double>(job.scale);
  i64 packed_head = -1;
  for (TaskRange tasks = {}; queue.refill(tasks, tile_count);) {
    const i64 task = tasks.begin++;
    const i64 row = task / tile_count / job.head_count, head = task / tile_count % job.head_count;
    const i64 first = task % tile_count * kTileRows;
    for (i64 token = 0; packed_head != task / tile_count && token < key_count; ++token) {
      const float *key = get_token(job.key, row, head, token),
                  *value = get_token(job.value, row, head, token);
      PanelRow* panel = &keys[token / kPanel * depth];
      for (i64 index = 0; index < depth; ++index) {
        panel[index].values[token % kPanel] = key[index] * scale;
      }
      for (i64 index = 0; index < depth; index += kPanel) {
        copy_floats(values[index / kPanel * key_count + token].values, value + index,
                    smaller(kPanel, depth - index));
      }
    }
    packed_head = task / tile_count;
    const int count = smaller(kTileRows, job.query_count - first);
    for (i64 column = 0; column < key_count; column += kTileColumns) {
      multiply_tile({get_token(job.query, row, head, first), job.query.token_stride,
                     keys[column / kPanel * depth].values, depth * kPanel, depth, nullptr, nullptr,
                     scores + column, score_stride, false},
                    count, smaller(kTileColumns, key_panels * kPanel - column));
    }
    float sums[kTileRows];
    for (int index = 0; index < count; ++index) {
      float* line = scores + index * score_stride;
      for (i64 column = key_count; column < score_stride; ++column) line[column] = -INFINITY;
      sums[index] = exponentiate_scores(line, score_stride);
    }
    const i64 stride = job.head_count * depth;
    float* output = at<float>(job.output) + (row * job.query_count + first) * stride + head * depth;
    for (i64 column = 0; column < depth; column += kTileColumns) {
      multiply_tile(
          {scores, score_stride, values[column / kPanel * key_count].values, key_count * kPanel,
           key_count, nullptr, nullptr, output + column, stride, false},
          count, smaller(kTileColumns, depth - column));
    }
    for (int index = 0; index < count; ++index) {
      const float factor = 1 / sums[index];
#pragma omp simd
      for (i64 column = 0; column < depth; ++column) output[index * stride + column] *= factor;
    }
  }
}

void attend(const Attention& job, int threads) {
  const i64 tasks = job.rows * job.head_count * divide_up(job.query_count, kTileRows);
  run_balanced(tasks, tasks * job.key_count * job.depth, threads,
               [&](TaskQueue queue) { attend_tiles(job, queue); });
}

}  // namespace attention
}  // namespace
}  // namespace dnnfl
