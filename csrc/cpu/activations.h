// Activations on vectors of any width.
#pragma once

#include <cmath>
#include <initializer_list>
#include <limits>

#include "../common/mask.h"
#include "simd.h"

namespace structdrop {

constexpr float kUnderflow = -87;  // e to any lower power is taken as 0

// e^x in float32 for kUnderflow <= x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. A NaN stays one.
template <class V>
SD_INLINE V exponential(V x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const V shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first of them short
  V series = splat<V>(1.f / 5040);
  for (const float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) series = series * r + 1 / factorial;
  return series * (V)(((Vec<uint32_t, sizeof(V) / 4>)shifted + 127u) << 23);
}

// x / (1 + e^-x). In float32 the power is kept negative, so it cannot overflow.
template <class V>
SD_INLINE V silu(V x) {
  if constexpr (sizeof x[0] == sizeof(double)) {
    for (size_t lane = 0; lane < sizeof x / sizeof(double); ++lane) x[lane] /= 1 + std::exp(-x[lane]);
    return x;
  } else {
    const V power = x < 0 ? x : -x, floor = splat<V>(kUnderflow);
    const V small = power < floor ? V{} : exponential(at_least(power, floor));
    return (x < 0 ? x * small : x) / (1 + small);
  }
}

// What `at_least` takes to apply an activation that is no curve.
SD_INLINE float floor_of(Activation activation) {
  return activation == kRelu ? 0 : -std::numeric_limits<float>::infinity();
}

// An activation for which `is_curve` holds.
template <class V>
SD_INLINE V curve(Activation activation, V x) {
  switch (activation) {
    case kSilu: return silu(x);
    default: return x;
  }
}

}  // namespace structdrop
