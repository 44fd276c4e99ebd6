// Transforms a convolution's weights and lays them out for the micro-kernel, a panel of output channels at a time.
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

inline thread_local Scratch<float> tap_scratch;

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
  int64_t panel_width(int64_t slab, int64_t column) const { return std::min<int64_t>(kPanel, columns(slab) - column); }
  int64_t room() const { return kPoints * odd_lines(depth() * panel_width(0, 0)); }  // that `each_point` needs
  int64_t point_step(int64_t slab) const { return odd_lines(depth() * columns(slab)); }
  int64_t slab_size() const { return kPoints * kPoints * point_step(0); }

  // Into a packed slab.
  void pack_panel(int64_t slab, int64_t column, float* packed) const {
    const int64_t first = slab * kSlab + column, width = panel_width(slab, column);
    float* const panel = packed + column * depth();
    kPoints == 1 ? transpose(first, width, panel)
                 : transform<0, kPoints>(taps_of(first, width), width, panel, point_step(slab));
  }

  // Calls use(point, panel) for each point of one panel. Only a line of points is in `memory` at a time, so that the
  // product finds them in the cache.
  template <class Use>
  void each_point(int64_t slab, int64_t column, float* memory, Use use) const {
    const int64_t first = slab * kSlab + column, width = panel_width(slab, column), step = odd_lines(depth() * width);
    if (kPoints == 1) return transpose(first, width, memory), use(0, memory);
    const Taps taps = taps_of(first, width);
    for (int y = 0; y < kPoints; ++y) {
      with_count<kPoints>(y + 1,
                          [&](auto end) { this->template transform<end() - 1, end()>(taps, width, memory, step); });
      for (int x = 0; x < kPoints; ++x) use(y * kPoints + x, memory + x * step);
    }
  }

 private:
  // A panel's weights, with the output channels as the vectors' lanes. Valid until this thread's next call.
  struct Taps {
    const float* data;
    int64_t tap_step, in_step;
  };

  // The panel of a 1x1 convolution.
  void transpose(int64_t first, int64_t width, float* panel) const {
    const Matrix<const float> source{weights_.data + first * weights_.out_step, weights_.out_step};
    transpose_rows(source, weights_.in_step, std::min(width, out_ - first), in_, panel, width);
    std::fill(panel + in_ * width, panel + depth() * width, 0.0f);
  }

  __attribute__((noinline)) Taps taps_of(int64_t first, int64_t width) const {
    const Weights& w = weights_;
    const float* const source = w.data + first * w.out_step;
    const int64_t rows = std::min(width, out_ - first), tap_size = odd_lines(in_ * width);
    float* const taps = tap_scratch.get(kTaps * kTaps * tap_size);
    if (w.x_step == 1 && w.y_step == kTaps && w.in_step == kTaps * kTaps) {  // PyTorch's default layout
      transpose_rows({source, w.out_step}, 1, rows, in_ * kTaps * kTaps, taps, width);
      return {taps, width, kTaps * kTaps * width};
    }
    for (int tap = 0; tap < kTaps * kTaps; ++tap)
      transpose_rows({source + tap / kTaps * w.y_step + tap % kTaps * w.x_step, w.out_step}, w.in_step, rows, in_,
                     taps + tap * tap_size, width);
    return {taps, tap_size, width};
  }

  // Writes the panels of the points in lines kFirst to kLast, `step` apart. The compiler drops the other lines' work.
  template <int kFirst, int kLast>
  __attribute__((noinline)) void transform(const Taps taps, int64_t width, float* panels, int64_t step) const {
    for (int point = 0; point < (kLast - kFirst) * kPoints; ++point)
      std::fill(panels + point * step + in_ * width, panels + point * step + depth() * width, 0.0f);
    for (int64_t in = 0, count = in_; in < count; ++in)
      for (int64_t lane = 0; lane < width; lane += kLanes) {
        const float* const from = taps.data + in * taps.in_step + lane;
        int64_t at = in * width + lane;
        transform_tile<kTaps, kPoints, Tile::weight>(
            [&](int y, int x) SD_LAMBDA { return load<Floats>(from + (y * kTaps + x) * taps.tap_step); },
            [&](int y, int, Floats u) SD_LAMBDA {
              if (y < kFirst || y >= kLast) return;
              asm("" : "+r"(at));  // or GCC works out every point's offset beforehand, and spills them
              store(panels + std::exchange(at, at + step), u);
            });
      }
  }

  const Weights weights_;
  const int64_t in_, out_;
};

}  // namespace structdrop
