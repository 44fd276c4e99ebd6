// The activations of a pipeline's layers, in float32, to about 2e-7 of their input. A NaN stays one.
#pragma once

#include <limits>

#include "../common/activations.h"
#include "simd.h"

namespace structdrop {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// No activation, ReLU and ReLU6 are a clamp, which kernels apply in their registers. All others are a pass of their
// own.
struct Clamp {
  float floor, ceiling;

  explicit Clamp(Activation activation)
      : floor(activation == kRelu || activation == kRelu6 ? 0 : -kInfinity),
        ceiling(activation == kRelu6 ? 6 : kInfinity) {}
  static bool covers(Activation activation) { return activation <= kRelu || activation == kRelu6; }
  SD_INLINE Floats operator()(Floats v) const {
    return at_most(at_least(v, splat<Floats>(floor)), splat<Floats>(ceiling));
  }
};

// An activation is a long chain of dependent steps. So each step is taken for kUnroll vectors before the next one is.
constexpr int kUnroll = 4;
using Unrolled = Floats[kUnroll];
#define SD_EACH(step) SD_UNROLL for (int i = 0; i < kUnroll; ++i) step

// x = 2^x for -126 <= x <= 128, where it is infinite.
SD_INLINE void power_of_two(Unrolled& x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves the nearest integer, as an exponent, in the low bits
  Unrolled shifted, series;
  SD_EACH(shifted[i] = x[i] + kRound);
  SD_EACH(x[i] -= shifted[i] - kRound);
  SD_EACH(series[i] = x[i] * 0.00132647423f + 0.00967151798f);
  SD_EACH(series[i] = series[i] * x[i] + 0.0555073376f);
  SD_EACH(series[i] = series[i] * x[i] + 0.24022242f);
  SD_EACH(series[i] = series[i] * x[i] + 0.693146978f);
  SD_EACH(x[i] = (series[i] * x[i] + 1) * (Floats)((Words)shifted[i] << 23));
}

// x = top(x) / (1 + 2^power(x))
template <class Top, class Power>
SD_INLINE void logistic(Unrolled& x, Top top, Power power) {
  Unrolled t;
  SD_EACH(t[i] = at_most(at_least(power(x[i]), splat<Floats>(-126.f)), splat<Floats>(128.f)));
  power_of_two(t);
  SD_EACH(x[i] = top(x[i]) / (1 + t[i]));
}

// relu(x) - |x| * Phi(-|x|), with a minimax polynomial for the logarithm of Phi.
SD_INLINE void gelu(Unrolled& x) {
  Unrolled a, t;
  SD_EACH(a[i] = at_most((Floats)((Words)x[i] & 0x7fffffffu), splat<Floats>(10.f)));
  SD_EACH(t[i] = a[i] * 2.38614945e-05f - 0.000689340198f);
  SD_EACH(t[i] = t[i] * a[i] + 0.00782349996f);
  SD_EACH(t[i] = t[i] * a[i] - 0.0530276587f);
  SD_EACH(t[i] = t[i] * a[i] - 0.459041521f);
  SD_EACH(t[i] = t[i] * a[i] - 1.15112184f);
  SD_EACH(t[i] = t[i] * a[i] - 1);
  power_of_two(t);
  SD_EACH(x[i] = (x[i] < 0 ? x[i] * 0 : x[i]) - a[i] * t[i]);  // not a plain 0: in PyTorch, -inf gives NaN
}

// Calls `use` with a function that applies the activation to kUnroll vectors, in place. Not for a clamp or kPrelu.
// An activation without a case here runs lane by lane.
template <class Use>
SD_INLINE void with_vector_activation(Activation activation, Use use) {
  constexpr float kLog2e = 1.44269504f, kTanh = -2 * 0.797884561f * kLog2e;
  const auto ramp = [](Floats x) SD_LAMBDA { return Clamp(kRelu6)(x + 3) * (1.f / 6); };
  const auto same = [](Floats x) SD_LAMBDA { return x; };
  const auto one = [](Floats) SD_LAMBDA { return splat<Floats>(1.f); };
  const auto negated = [](Floats x) SD_LAMBDA { return x * -kLog2e; };
  const auto cubic = [](Floats x) SD_LAMBDA { return x * (x * x * (0.044715f * kTanh) + kTanh); };
  switch (activation) {
    case kSilu: return use([&](Unrolled& x) SD_LAMBDA { logistic(x, same, negated); });
    case kSigmoid: return use([&](Unrolled& x) SD_LAMBDA { logistic(x, one, negated); });
    case kGelu: return use([&](Unrolled& x) SD_LAMBDA { gelu(x); });
    case kGeluTanh: return use([&](Unrolled& x) SD_LAMBDA { logistic(x, same, cubic); });
    case kHardswish: return use([&](Unrolled& x) SD_LAMBDA { SD_EACH(x[i] *= ramp(x[i])); });
    case kHardsigmoid: return use([&](Unrolled& x) SD_LAMBDA { SD_EACH(x[i] = ramp(x[i])); });
    case kIdentity: case kRelu: case kRelu6: case kPrelu: return;
    default:
      use([=](Unrolled& x) SD_LAMBDA {
        with_activation(activation, [&](auto function) SD_LAMBDA {
          for (Floats& v : x)
            for (int lane = 0; lane < kLanes; ++lane) v[lane] = function(v[lane]);
        });
      });
  }
}

}  // namespace structdrop
