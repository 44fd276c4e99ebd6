// A convolution as Python passes it, in float32 and channels-last.
#pragma once

#include "../common/mask.h"

namespace structdrop {

struct Maps {
  float* data;
  int64_t rows, height, width, channels;

  float* row(int64_t r) const { return data + r % rows * height * width * channels; }  // few rows repeat
};

struct Weights {
  float* data;
  int64_t out_step, in_step, y_step, x_step;  // in floats
};

// y = activation(row_gain * (conv(mask(prologue(x))) * scale + shift) + residual)
//
// For a gradient, `y` holds the output's, the result goes to `x` or `weights`, and only the mask is fused.
struct Conv {
  Maps x, y;
  Weights weights;
  int64_t taps, stride, pad_y, pad_x;
  const Mask* mask;  // this and the pointers below may be null
  Prologue prologue;
  const float *scale, *shift, *row_gains;  // a row whose gain is 0 is not computed
  Maps residual;
  Activation activation;
};

}  // namespace structdrop
