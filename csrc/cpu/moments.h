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
};

}  // namespace structdrop
