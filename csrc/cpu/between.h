#pragma once

#include <algorithm>

#include "layer.h"
#include "simd.h"

namespace structdrop {

// The two cells between which linear interpolation finds cell `at` of `out`, rounded as in PyTorch.
struct Between {
  int64_t low, high;
  float share;  // of the second

  Between() = default;
  Between(int64_t at, int64_t in, int64_t out, Input::Mode mode) {
    const bool corners = mode == Input::kAlignedCorners;
    const float ratio = corners ? float(in - 1) / float(std::max<int64_t>(out - 1, 1)) : float(in) / float(out);
    const float place = corners ? ratio * float(at) : std::max(ratio * (float(at) + 0.5f) - 0.5f, 0.f);
    low = in == out ? at : std::min(int64_t(place), in - 1), high = in == out ? at : std::min(low + 1, in - 1);
    share = in == out ? 0 : std::clamp(place - float(low), 0.f, 1.f);
  }
};

SD_INLINE Floats mix(Floats a, Floats b, float share) { return a * (1 - share) + b * share; }

}  // namespace structdrop
