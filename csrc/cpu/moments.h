// The running sums of a softmax over samples, as Python passes them.
#pragma once

#include <cstdint>

namespace structdrop {

struct Moments {
  const float* logits;
  double *mean, *squares, *entropies;  // dense (rows, classes, cells), and (rows, cells)
  int64_t samples, rows, classes, cells;
  int64_t steps[4];  // of `logits`, in floats
  int64_t earlier;   // samples already in the sums
  int64_t mode;  // an `Input::Mode`. Unless it is 0, the logits are dense maps of `small`, to be resized to `size`.
  int64_t small[3], size[3];
};

}  // namespace structdrop
