// The activations, for host and device, in the order of structdrop_fast/_ir/activations.py.
#pragma once

#include <cmath>

#include "philox.h"

// Each row is the constant, Python's name, and the value at a float x. "prelu" also reads a slope, so kernels apply it.
#define SD_ACTIVATIONS(ROW)                                                           \
  ROW(kIdentity, "identity", x)                                                       \
  ROW(kRelu, "relu", x < 0 ? 0.0f : x)                                                \
  ROW(kRelu6, "relu6", relu6(x))                                                      \
  ROW(kPrelu, "prelu", x)                                                             \
  ROW(kSilu, "silu", x * sigmoid(x))                                                  \
  ROW(kGelu, "gelu", x * (0.5f + 0.5f * erff(x * 0.70710678f)))                       \
  ROW(kGeluTanh, "gelu_tanh", x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x))) \
  ROW(kHardswish, "hardswish", x * (relu6(x + 3) * (1.0f / 6)))                       \
  ROW(kSigmoid, "sigmoid", sigmoid(x))                                                \
  ROW(kHardsigmoid, "hardsigmoid", relu6(x + 3) * (1.0f / 6))

namespace structdrop {

#define SD_CONSTANT(constant, name, value) constant,
enum Activation : int64_t { SD_ACTIVATIONS(SD_CONSTANT) };
#undef SD_CONSTANT

SD_INLINE float relu6(float x) { return x < 0 ? 0.0f : x > 6 ? 6.0f : x; }

SD_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0f, 1 + __expf(-x));
#else
  return 1 / (1 + expf(-x));
#endif
}

// Calls `use` with the activation as a function of one float.
template <class Use>
SD_INLINE void with_activation(Activation activation, Use use) {
  switch (activation) {
#define SD_CASE(constant, name, value) \
  case constant: return use([](float x) { return value; });
    SD_ACTIVATIONS(SD_CASE)
#undef SD_CASE
  }
}

}  // namespace structdrop
