// Activation functions on several vectors at once. Their steps are interleaved, because one
// vector's chain of dependent steps is too long for a processor to overlap. All of them keep NaN.
#pragma once

#include "vectors.h"

namespace dnnfl {
namespace {

constexpr int kBundleSize = 4, kBundleFloats = kBundleSize * kWidth;

struct Bundle {
  Floats vectors[kBundleSize];
};

DNNFL_INLINE Bundle load_bundle(const float* from) {
  Bundle bundle;
#pragma GCC unroll 4
  for (int index = 0; index < kBundleSize; ++index) {
    bundle.vectors[index] = load(from + index * kWidth);
  }
  return bundle;
}

DNNFL_INLINE void store_bundle(float* to, const Bundle& bundle) {
#pragma GCC unroll 4
  for (int index = 0; index < kBundleSize; ++index) {
    store(to + index * kWidth, bundle.vectors[index]);
  }
}

// Applies `function` to the corresponding vectors of `bundles`.
template <class Function, class... Bundles>
DNNFL_INLINE Bundle map_vectors(Function function, const Bundles&... bundles) {
  Bundle result;
#pragma GCC unroll 4
  for (int index = 0; index < kBundleSize; ++index) {
    result.vectors[index] = pin_order(function(bundles.vectors[index]...));
  }
  return result;
}

// Horner's rule; the coefficients start with the constant term.
template <class... Rest>
DNNFL_INLINE Bundle evaluate_polynomial(const Bundle& x, float first, float second, Rest... rest) {
  const auto step = [=](Floats a, Floats b) { return multiply_add(a, b, broadcast(first)); };
  if constexpr (sizeof...(rest) == 0) {
    return map_vectors([=](Floats v) { return step(v, broadcast(second)); }, x);
  } else {
    return map_vectors(step, evaluate_polynomial(x, second, rest...), x);
  }
}

// e ** (x * scale) + addend. The power is 0 below 2 ** -126.5 and infinite above 2 ** 127.5;
// between them, the polynomial's relative error is below 1e-7.
DNNFL_INLINE Bundle compute_exp(const Bundle& x, float scale, float addend) {
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  const Bundle exponent = map_vectors(
      [=](Floats v) { return clamp_above(clamp_below(v * (scale * kLog2E), -127), 128); }, x);
  const Bundle rounded = map_vectors([=](Floats v) { return v + kRounder; }, exponent);
  const Bundle fraction =
      map_vectors([=](Floats v, Floats r) { return v - (r - kRounder); }, exponent, rounded);
  return map_vectors(
      [=](Floats r, Floats p) {
        return multiply_add((Floats)((Words)r << 23), p, broadcast(addend));
      },
      rounded,
      evaluate_polynomial(fraction, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151266f,
                          0.00132647269f));
}

// x * sigmoid(y * scale)
DNNFL_INLINE Bundle gate_by_sigmoid(const Bundle& x, const Bundle& y, float scale) {
  return map_vectors([](Floats a, Floats b) { return a / b; }, x, compute_exp(y, -scale, 1));
}

DNNFL_INLINE Bundle multiply_bundles(const Bundle& x, const Bundle& y) {
  return map_vectors([](Floats a, Floats b) { return a * b; }, x, y);
}

// With erfc as in Abramowitz and Stegun's formula 7.1.26, whose absolute error is below 1.5e-7.
DNNFL_INLINE Bundle compute_gelu(const Bundle& x) {
  const auto get_magnitude = [](Floats v) { return (Floats)((Words)v & 0x7fffffff); };
  const Bundle t = map_vectors(
      [=](Floats v) { return 1 / (1 + get_magnitude(v) * (0.3275911f * 0.70710678f)); }, x);
  const Bundle gaussian = compute_exp(multiply_bundles(x, x), -0.5f, 0);
  const Bundle half_series =
      evaluate_polynomial(t, 0.254829592f / 2, -0.284496736f / 2, 1.421413741f / 2,
                          -1.453152027f / 2, 1.061405429f / 2);
  return map_vectors(
      [=](Floats v, Floats half_erfc) { return clamp_below(v, 0) - get_magnitude(v) * half_erfc; },
      x, multiply_bundles(half_series, multiply_bundles(t, gaussian)));
}

// In the order of ACTIVATIONS in dnnfl_fast/kernels/convolution.py.
enum Activation {
  kIdentity,
  kRelu,
  kRelu6,
  kHardswish,
  kSilu,
  kGelu,
  kGeluTanh,
  kSigmoid,
  kHardsigmoid
};

template <int kActivation>
DNNFL_INLINE Bundle activate(const Bundle& x) {
  const auto relu6 = [](Floats v) { return clamp_above(clamp_below(v, 0), 6); };
  switch (kActivation) {
    case kRelu:
      return map_vectors([](Floats v) { return clamp_below(v, 0); }, x);
    case kRelu6:
      return map_vectors(relu6, x);
    case kHardswish:
      return map_vectors([=](Floats v) { return v * (relu6(v + 3) * (1.0f / 6)); }, x);
    case kHardsigmoid:
      return map_vectors([=](Floats v) { return relu6(v + 3) * (1.0f / 6); }, x);
    case kSigmoid:
      return map_vectors([](Floats v) { return 1 / v; }, compute_exp(x, -1, 1));
    case kSilu:
      return gate_by_sigmoid(x, x, 1);
    case kGelu:
      return compute_gelu(x);
    case kGeluTanh: {
      const Bundle factor = evaluate_polynomial(multiply_bundles(x, x), 1.0f, 0.044715f);
      return gate_by_sigmoid(x, multiply_bundles(x, factor), 1.59576912f);
    }
    default:
      return x;
  }
}

template <int kActivation>
__attribute__((noinline)) void activate_bundles(float* values, i64 count) {
  for (; count > 0; --count, values += kBundleFloats) {
    store_bundle(values, activate<kActivation>(load_bundle(values)));
  }
}

// Applies the activation with this code in place, to `row_count` rows of `size` floats.
DNNFL_INLINE void apply_activation(i64 code, float* values, i64 size, int row_count = 1,
                                   i64 stride = 0) {
  constexpr void (*kFunctions[])(float*, i64) = {nullptr,
                                                 activate_bundles<kRelu>,
                                                 activate_bundles<kRelu6>,
                                                 activate_bundles<kHardswish>,
                                                 activate_bundles<kSilu>,
                                                 activate_bundles<kGelu>,
                                                 activate_bundles<kGeluTanh>,
                                                 activate_bundles<kSigmoid>,
                                                 activate_bundles<kHardsigmoid>};
  if (code == kIdentity) return;
  if (size == stride) size *= row_count, row_count = 1;
  for (; row_count > 0; --row_count, values += stride) {
    kFunctions[code](values, size / kBundleFloats);
    if (const i64 remainder = size % kBundleFloats) {
      float padded[kBundleFloats] = {};
      memcpy(padded, values + size - remainder, remainder * sizeof(float));
      kFunctions[code](padded, 1);
      memcpy(values + size - remainder, padded, remainder * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace dnnfl
