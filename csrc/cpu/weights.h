// Turns weights so that a vector holds several output channels. Each call packs them anew, so none can go stale.
#pragma once

#include "gemm.h"

namespace structdrop {

// Larger packed weights would not stay in the cache, and then packing them where they are used is cheaper.
constexpr int64_t kMostPackedFloats = 3 << 20;

// to (count x width, with lines `pitch` apart) = the transpose of `from` (rows x count), with zeros for missing rows.
// `width` is whole vectors. Floats of a row lie `step` apart.
inline void transpose_rows(Matrix<const float> from, int64_t step, int64_t rows, int64_t count, float* to,
                           int64_t width, int64_t pitch = 0) {
  pitch = pitch ? pitch : width;
  for (int64_t row = 0; row < width; row += kLanes) {
    const int64_t lanes = std::clamp<int64_t>(rows - row, 0, kLanes);
    const float* const source = lanes ? from.data + row * from.pitch : from.data;
    // Rows of under four floats are read into the ones after them.
    const bool fours =
        step == 1 && lanes == kLanes && (count >= 4 || (from.pitch == count && row + kLanes + 3 <= rows));
    if (from.pitch == 1) {
      for (int64_t k = 0; k < count; ++k) store(to + k * pitch + row, load_some(source + k * step, lanes));
    } else if (fours) {
      for (int64_t k = 0; k < count; k += 4) {
        k = std::max<int64_t>(std::min(k, count - 4), 0);
        Floats columns[4];
        load_columns(source + k, from.pitch, columns);
        SD_UNROLL
        for (int i = 0; i < 4; ++i)
          if (i < count) store(to + (k + i) * pitch + row, columns[i]);
      }
    } else {
      for (int64_t k = 0; k < count; ++k)
        for (int64_t lane = 0; lane < kLanes; ++lane)
          to[k * pitch + row + lane] = lane < lanes ? load<float>(source + lane * from.pitch + k * step) : 0;
    }
  }
}

// Weights by output channel, input channel and tap.
struct Filters {
  const float* data;
  int64_t out_step, in_step, tap_step;
};

// Some output channels' weights, with those as the lanes of vectors.
struct Taps {
  const float* data;
  int64_t in_step, tap_step;
};

// `rows` output channels, filled up with zeros to `width`. Without a place `to`, it is valid until this thread's next
// call.
inline Taps gather_taps(const Filters w, int64_t rows, int64_t in, int64_t taps, int64_t width, float* to) {
  thread_local Scratch<float> scratch;
  const int64_t tap_size = odd_lines(in * width);
  if (!to) to = scratch.get(taps * tap_size);
  if (taps > 1 && w.tap_step == 1) {  // PyTorch's default layout, in which the input channels may follow on
    const int64_t joined = w.in_step == taps ? in : 1;
    for (int64_t c = 0; c < in; c += joined)
      transpose_rows({w.data + c * w.in_step, w.out_step}, 1, rows, joined * taps, to + c * taps * width, width);
    return {to, taps * width, width};
  }
  for (int64_t tap = 0; tap < taps; ++tap)
    transpose_rows({w.data + tap * w.tap_step, w.out_step}, w.in_step, rows, in, to + tap * tap_size, width);
  return {to, width, tap_size};
}

}  // namespace structdrop
