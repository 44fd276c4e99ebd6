// A weight gradient as Python passes it, in float32 and channels-last.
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

// `y` holds the gradient of conv(mask(x), weights), and `weights` gets its own.
struct Conv {
  Maps x, y;
  Weights weights;
  int64_t taps, stride, pad_y, pad_x;
  const Mask* mask;  // or null
};

}  // namespace structdrop
