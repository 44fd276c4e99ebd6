// Transforms a convolution's weights and lays them out for the micro-kernel, a slab of output channels at a time.
//
// This is cheaper than reading packed weights back from memory, so none are kept from one call to the next.
#pragma once

#include "conv.h"
#include "gemm.h"
#include "tiles.h"

namespace structdrop {

// to (count x width) = the transpose of `from` (rows x count), with zeros for missing rows. `width` is whole vectors.
// Floats of a row lie `step` apart.
inline void transpose_rows(Matrix<const float> from, int64_t step, int64_t rows, int64_t count, float* to,
                           int64_t width) {
  for (int64_t row = 0; row < width; row += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, rows - row);
    const float* const source = from.data + row * from.pitch;
    int64_t k = 0;
    if (lanes == kLanes && from.pitch == 1) {
      for (; k < count; ++k) store(to + k * width + row, load<Floats>(source + k * step));
    } else if (lanes == kLanes && step == 1) {
      for (; k + 4 <= count; k += 4) {
        Floats columns[4];
        load_columns(source + k, from.pitch, columns);
        SD_UNROLL
        for (int i = 0; i < 4; ++i) store(to + (k + i) * width + row, columns[i]);
      }
    }
    for (; k < count; ++k)
      for (int64_t lane = 0; lane < kLanes; ++lane)
        to[k * width + row + lane] = lane < lanes ? load<float>(source + lane * from.pitch + k * step) : 0;
  }
}

// A packed slab is (points, panels, depth, columns of the panel), so it is read front to back.
template <class Tile>
class WeightPacker {
  static constexpr int kTaps = Tile::kTaps, kPoints = Tile::kPoints;

 public:
  WeightPacker(const Weights& weights, int64_t in_channels, int64_t out_channels)
      : weights_(weights), in_(in_channels), out_(out_channels) {}

  // Both kinds of channels are padded with zeros.
  int64_t depth() const { return round_up(in_, kDepthStep); }
  int64_t columns(int64_t slab) const { return std::min<int64_t>(kSlab, round_up(out_, kLanes) - slab * kSlab); }
  int64_t slabs() const { return ceil_div(out_, kSlab); }
  int64_t point_step(int64_t slab) const { return odd_lines(depth() * columns(slab)); }
  int64_t slab_size() const { return kPoints * kPoints * point_step(0); }

  void pack_slab(int64_t slab, float* to) const {
    for (int64_t column = 0; column < columns(slab); column += kPanel) pack_panel(slab, column, to);
  }

  __attribute__((noinline)) void pack_panel(int64_t slab, int64_t column, float* packed) const {
    const int64_t first = slab * kSlab + column, width = std::min<int64_t>(kPanel, columns(slab) - column);
    const int64_t rows = std::min(width, out_ - first), step = point_step(slab);
    const Weights& w = weights_;
    const float* const source = w.data + first * w.out_step;
    float* const panel = packed + column * depth();
    for (int point = 0; point < kPoints * kPoints; ++point)
      std::fill_n(panel + point * step + in_ * width, (depth() - in_) * width, 0.0f);
    if (kPoints == 1) return transpose_rows({source, w.out_step}, w.in_step, rows, in_, panel, width);

    // First the output channels become the vectors' lanes.
    thread_local Scratch<float> scratch;
    const int64_t tap_size = odd_lines(in_ * width);
    float* const taps = scratch.get(kTaps * kTaps * tap_size);
    int64_t tap_step = tap_size, in_step = width;
    if (w.x_step == 1 && w.y_step == kTaps && w.in_step == kTaps * kTaps) {  // PyTorch's default layout
      transpose_rows({source, w.out_step}, 1, rows, in_ * kTaps * kTaps, taps, width);
      tap_step = width, in_step = kTaps * kTaps * width;
    } else {
      for (int tap = 0; tap < kTaps * kTaps; ++tap)
        transpose_rows({source + tap / kTaps * w.y_step + tap % kTaps * w.x_step, w.out_step}, w.in_step, rows, in_,
                       taps + tap * tap_size, width);
    }
    for (int64_t in = 0; in < in_; ++in)
      for (int64_t lane = 0; lane < width; lane += kLanes) {
        const float* const from = taps + in * in_step + lane;
        int64_t at = in * width + lane;
        transform_tile<kTaps, kPoints, Tile::weight>(
            [&](int y, int x) SD_LAMBDA { return load<Floats>(from + (y * kTaps + x) * tap_step); },
            [&](int, int, Floats u) SD_LAMBDA {
              asm("" : "+r"(at));
              store(panel + std::exchange(at, at + step), u);
            });
      }
  }

 private:
  const Weights weights_;
  const int64_t in_, out_;
};

}  // namespace structdrop
