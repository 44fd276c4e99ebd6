// How a block's threads share the values of a tile, in either layout.
//
// A thread keeps the same few channels for the whole tile, so BatchNorm's vectors stay in registers. At each step it
// takes a patch of several vectors, and loads them all before it uses the first.
#pragma once

#include <cmath>

#include "tiles.cuh"
#include "values.cuh"

namespace structdrop {

// A kernel's template argument. Vectors of `Width` values run along the channels if `ChannelsLast`, else the cells.
template <class T, int Width, bool ChannelsLast>
struct Layout {
  using Value = T;
  using Real = RealOf<T>;
  using Values = Vector<T, Width>;
  static constexpr int kWidth = Width;
  static constexpr bool kChannelsLast = ChannelsLast;
  static constexpr int kVectors = Width == 1 && sizeof(T) < 8 ? 8 : 4;  // in a patch
  static constexpr int kChannels = ChannelsLast ? Width : kVectors;     // of a thread
  static constexpr int kPixels = ChannelsLast ? kVectors : Width;       // of a patch

  // Which of the thread's channels, and of the patch's pixels, value j of vector v belongs to.
  static SD_DEVICE int channel(int v, int j) { return ChannelsLast ? j : v; }
  static SD_DEVICE int pixel(int v, int j) { return ChannelsLast ? v : j; }

  // Whether the mask drops that value. Hiding the result of the AND keeps the test one instruction, not three.
  static SD_DEVICE bool dropped(const uint32_t (&bits)[kPixels], int v, int j) {
    uint32_t bit = bits[pixel(v, j)] & (1u << channel(v, j));
    asm("" : "+r"(bit));
    return bit != 0;
  }

  // In channels-last, four groups are at least two whole cache lines of a pixel.
  static Tiling tiling(const Extents& extents, int64_t halo) {
    return Tiling::of(extents, halo, ChannelsLast ? 4 : 1, kThreads * kChannels / 32);
  }
};

template <class T, class Run>
auto with_layout_of(const Drop& job, uintptr_t addresses, Run run) {
  constexpr int kFull = kVectorBytes / sizeof(T);
  const bool channels_last = job.channels > 1 && (job.channels_last || job.cells == 1);
  const auto fits = [&](int width) {
    return (channels_last ? job.channels : job.cells) % width == 0 && addresses % (width * sizeof(T)) == 0;
  };
  if (channels_last) return fits(kFull) ? run(Layout<T, kFull, true>{}) : run(Layout<T, 1, true>{});
  if (fits(kFull)) return run(Layout<T, kFull, false>{});
  if constexpr (sizeof(T) == 2)  // for maps such as 14 x 14
    if (fits(4)) return run(Layout<T, 4, false>{});
  return run(Layout<T, 1, false>{});
}

// Calls run(layout) with the widest layout that suits the job.
template <class Run>
auto with_layout(const Drop& job, Run run) {
  const uintptr_t addresses = uintptr_t(job.x) | uintptr_t(job.out);
  switch (job.dtype) {
    case kFloat32: return with_layout_of<float>(job, addresses, run);
    case kFloat64: return with_layout_of<double>(job, addresses, run);
    case kFloat16: return with_layout_of<__half>(job, addresses, run);
    default: return with_layout_of<__nv_bfloat16>(job, addresses, run);
  }
}

inline Extents extents_of(const Drop& job) {
  const int64_t samples = job.mask ? job.mask->samples : 1;
  return {samples, job.rows / samples, job.channels, job.cells};
}

// This thread's way through a tile. Threads form `lanes` along the channels by `rows` along the pixels, numbered so
// that neighbours touch neighbouring memory. A patch is named by its first pixel, counted from the tile's.
template <class L>
class Walk {
 public:
  SD_DEVICE Walk(const Tiling& tiling, const Tile& tile)
      : lanes_((tile.channels + L::kChannels - 1) / L::kChannels),
        rows_(kThreads / lanes_),
        pixels_(tile.pixels),
        cell_(tiling.cells, L::kChannelsLast ? 0 : tile.first_pixel()) {
    const int thread = threadIdx.x;
    const int lane = L::kChannelsLast ? thread % lanes_ : thread / rows_;
    const int row = L::kChannelsLast ? thread / lanes_ : thread % rows_;
    const bool idle = thread >= lanes_ * rows_;
    channel_ = idle ? 0 : lane * L::kChannels;
    channels_ = tile.channels - channel_;
    first_ = idle ? pixels_ : L::kChannelsLast ? row : row * L::kWidth;

    const int64_t channel = 32 * tile.first_group() + channel_, cells = tiling.cells.length;
    if constexpr (L::kChannelsLast) {
      base_ = tile.first_pixel() * tiling.channels + channel;
      jump_ = tiling.channels;
      stride_ = rows_ * tiling.channels;
    } else {
      base_ = (cell_.lap * tiling.channels + channel) * cells + cell_.at;
      jump_ = (tiling.channels - 1) * cells;
      stride_ = cells;
    }
  }

  SD_DEVICE int first() const { return first_; }
  SD_DEVICE int step() const { return rows_ * L::kPixels; }

  // The thread's first channel, counted from the tile's, and whether its channel c exists.
  SD_DEVICE int channel() const { return channel_; }
  SD_DEVICE bool has_channel(int c) const { return L::kChannelsLast || c < channels_; }

  // In channels-last, the pixel of a patch's vector v.
  SD_DEVICE int pixel(int patch, int v) const { return patch + v * rows_; }

  // Whether a patch's vector v exists, and where its first vector lies in its sample.
  SD_DEVICE bool has(int patch, int v) const { return L::kChannelsLast ? patch + v * rows_ < pixels_ : v < channels_; }
  SD_DEVICE int64_t place(int patch) const {
    const int64_t jumps = uint32_t(L::kChannelsLast ? patch : cell_.laps(patch));
    return base_ + (L::kChannelsLast ? 0 : patch) + jumps * jump_;
  }

  SD_DEVICE void load(const typename L::Value* from, int patch, typename L::Values (&vectors)[L::kVectors]) const {
    int64_t at = place(patch);
    SD_UNROLL
    for (int v = 0; v < L::kVectors; ++v, at += stride_) {
      vectors[v] = {};
      if (has(patch, v)) vectors[v] = L::Values::load(from + at);
    }
  }

  SD_DEVICE void store(typename L::Value* to, int patch, const typename L::Values (&vectors)[L::kVectors]) const {
    int64_t at = place(patch);
    SD_UNROLL
    for (int v = 0; v < L::kVectors; ++v, at += stride_)
      if (has(patch, v)) vectors[v].store(to + at);
  }

  // For each pixel of a patch, a word in which bit c is the thread's channel c. `line` has the words of their group.
  SD_DEVICE void load_bits(const uint32_t* line, int patch, uint32_t (&bits)[L::kPixels]) const {
    if constexpr (L::kChannelsLast || L::kWidth < 4) {
      SD_UNROLL
      for (int p = 0; p < L::kPixels; ++p)
        bits[p] = !L::kChannelsLast ? line[patch + p] : has(patch, p) ? line[patch + p * rows_] : 0;
    } else {
      SD_UNROLL
      for (int p = 0; p < L::kPixels; p += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(line + patch + p);
        bits[p] = words.x, bits[p + 1] = words.y, bits[p + 2] = words.z, bits[p + 3] = words.w;
      }
    }
    SD_UNROLL
    for (int p = 0; p < L::kPixels; ++p) bits[p] >>= channel_ % 32;
  }

 private:
  int lanes_, rows_, pixels_, channel_, channels_, first_;
  Cursor cell_;
  int64_t base_, jump_, stride_;
};

}  // namespace structdrop
