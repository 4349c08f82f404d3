// The two transforms of Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), which needs a
// quarter of the multiplications. Between them, convolution.h does 36 matrix products.
//
// Only the CPU has these: cuDNN chooses such algorithms by itself.
#pragma once

#include "../core/arguments.h"
#include "loops.h"
#include "vectors.h"

namespace dnnfl {
namespace {
namespace winograd {

// The interpolation points are 0, +-kA, +-kB and infinity, as in kernels/winograd.py. They round
// several times less than the textbook's 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f;
constexpr float kAA = kA * kA, kBB = kB * kB;

DNNFL_INLINE void spread_line(const Floats (&d)[6], Floats (&out)[6]) {
  const Floats even_a = d[4] - kBB * d[2], odd_a = kA * (d[3] - kBB * d[1]);
  const Floats even_b = d[4] - kAA * d[2], odd_b = kB * (d[3] - kAA * d[1]);
  out[0] = even_a - kAA * (d[2] - kBB * d[0]);
  out[1] = even_a + odd_a;
  out[2] = even_a - odd_a;
  out[3] = even_b + odd_b;
  out[4] = even_b - odd_b;
  out[5] = (d[5] - kBB * d[3]) - kAA * (d[3] - kBB * d[1]);
}

DNNFL_INLINE void gather_line(const Floats (&m)[6], Floats (&out)[4]) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
  const Floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
  out[0] = m[0] + even_a + even_b;
  out[1] = kA * odd_a + kB * odd_b;
  out[2] = kAA * even_a + kBB * even_b;
  out[3] = kAA * kA * odd_a + kBB * kB * odd_b + m[5];
}

// The 6 x 6 input pixels behind 4 x 4 output pixels.
struct Patch {
  i64 out_height, out_width, image, top, left;
  const float* pixels[6][6];  // Null in the padding.

  DNNFL_INLINE Patch(const Winograd& job, i64 index)
      : out_height(job.height + 2 * job.padding_y - 2),
        out_width(job.width + 2 * job.padding_x - 2) {
    const i64 down = divide_up(out_height, 4), across = divide_up(out_width, 4);
    image = index / (down * across);
    top = index / across % down * 4;
    left = index % across * 4;
    for (int row = 0; row < 6; ++row) {
      for (int column = 0; column < 6; ++column) {
        const i64 y = top + row - job.padding_y, x = left + column - job.padding_x;
        const bool inside = y >= 0 && y < job.height && x >= 0 && x < job.width;
        const i64 pixel = (image * job.height + y) * job.width + x;
        pixels[row][column] = inside ? at<const float>(job.input) + pixel * job.channels : nullptr;
      }
    }
  }

  // Whether an output pixel sees only zeros. Its sum must then be exactly 0, as it is in a direct
  // convolution, and not the rounding left by its neighbours, which would count as activity.
  DNNFL_INLINE bool blank(int row, int column, i64 channels) const {
    for (int index = 0; index < 9; ++index) {
      const float* pixel = pixels[row + index / 3][column + index % 3];
      for (i64 start = 0; pixel && start < channels; start += 16) {
        u32 bits = 0;
        for (int lane = 0; lane < 16; ++lane) bits |= bit_cast<u32>(pixel[start + lane]);
        if (bits << 1) return false;
      }
    }
    return true;
  }
};

void spread(const Winograd& job, int threads) {
  in_parallel(job.patches, job.patches * 36 * job.channels, threads, [job](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const Patch patch(job, job.first + index);
      float* out = at<float>(job.transformed) + index * 36 * job.channels;
      for (i64 channel = 0; channel < job.channels; channel += kWidth) {
        Floats rows[6][6], line[6], done[6];
#pragma GCC unroll 6
        for (int row = 0; row < 6; ++row) {
          for (int column = 0; column < 6; ++column) {
            const float* pixel = patch.pixels[row][column];
            line[column] = pixel ? load(pixel + channel) : Floats{};
          }
          spread_line(line, rows[row]);
        }
#pragma GCC unroll 6
        for (int column = 0; column < 6; ++column) {
          for (int row = 0; row < 6; ++row) line[row] = rows[row][column];
          spread_line(line, done);
          for (int row = 0; row < 6; ++row) {
            store(out + (row * 6 + column) * job.channels + channel, done[row]);
          }
        }
      }
    }
  });
}

void gather(const Winograd& job, int threads) {
  const i64 channels = job.out_channels;
  in_parallel(
      job.patches, job.patches * 36 * channels, threads, [job, channels](i64 begin, i64 end) {
        for (i64 index = begin; index < end; ++index) {
          const Patch patch(job, job.first + index);
          const float* products = at<const float>(job.transformed) + index * 36 * channels;
          const int height = smaller(4, patch.out_height - patch.top);
          const int width = smaller(4, patch.out_width - patch.left);
          const i64 corner =
              (patch.image * patch.out_height + patch.top) * patch.out_width + patch.left;
          bool blank[4][4];
          for (int pixel = 0; pixel < 16; ++pixel) {
            blank[pixel / 4][pixel % 4] = patch.blank(pixel / 4, pixel % 4, job.channels);
          }
          for (i64 channel = 0; channel < channels; channel += kWidth) {
            Floats columns[6][4], line[6], done[4];
#pragma GCC unroll 6
            for (int column = 0; column < 6; ++column) {
              for (int row = 0; row < 6; ++row) {
                line[row] = load(products + (row * 6 + column) * channels + channel);
              }
              gather_line(line, columns[column]);
            }
            const Floats bias = job.bias ? load(at<const float>(job.bias) + channel) : Floats{};
            for (int row = 0; row < height; ++row) {
              for (int column = 0; column < 6; ++column) line[column] = columns[column][row];
              gather_line(line, done);
              for (int column = 0; column < width; ++column) {
                const i64 offset = (corner + row * patch.out_width + column) * channels + channel;
                Floats sum = blank[row][column] ? bias : done[column] + bias;
                if (job.residual) sum += load(at<const float>(job.residual) + offset);
                if (job.relu) sum = clamp_below(sum, 0);
                store(at<float>(job.output) + offset, sum);
              }
            }
          }
        }
      });
}

}  // namespace winograd
}  // namespace
}  // namespace dnnfl
