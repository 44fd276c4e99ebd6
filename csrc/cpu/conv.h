// A weight gradient as Python passes it, in float32 and channels-last.
#pragma once

#include "../common/mask.h"

namespace structdrop {

struct Maps {
  float* data;
  int64_t rows, depth, height, width, channels;

  float* plane(int64_t row, int64_t z) const { return data + (row * depth + z) * height * width * channels; }
};

// `y` holds the gradient of conv(mask(x), weights), and `weights` gets its own.
struct Conv {
  Maps x, y;
  float* weights;
  int64_t out_step, in_step, tap_steps[3];  // in floats
  int64_t taps[3], stride[3], padding[3];   // the stride is 1 or 2 along the lines, and the same across several lines
  const Mask* mask;                         // or null
};

}  // namespace structdrop
