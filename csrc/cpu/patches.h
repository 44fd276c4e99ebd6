// Cuts maps into tiles, and reads those through the mask into an input transform, for the weight gradient.
#pragma once

#include <vector>

#include "conv.h"
#include "runtime.h"
#include "tiles.h"
#include "words.h"

namespace structdrop {

// A thread's memory for its block of tiles, and the calling thread's for what all threads read.
inline thread_local Scratch<float> block_scratch, shared_scratch;

// Tiles of one plane that form a rectangle.
struct Patch {
  int64_t row, z, y, x, height, width;  // `z` is the output's plane
  int64_t slot;  // the first tile's place in its block
};

// Numbers the tiles of the output's planes from `front` to `back`: row by row, plane by plane and line by line.
struct Tiling {
  int64_t rows, front, planes, height, width;  // the last two in tiles

  Tiling(const Maps& maps, int64_t front, int64_t back, int side)
      : rows(maps.rows),
        front(front),
        planes(std::max<int64_t>(back - front, 0)),
        height(ceil_div(maps.height, side)),
        width(ceil_div(maps.width, side)) {}

  int64_t tiles() const { return rows * planes * height * width; }

  template <class Visit>
  void each_patch(int64_t first, int64_t last, Visit visit) const {
    for (int64_t tile = first; tile < last;) {
      const int64_t line = tile / width, x = tile % width, y = line % height;
      const int64_t across = std::min(width - x, last - tile);
      const int64_t down = across < width ? 1 : std::min(height - y, (last - tile) / width);
      visit(Patch{line / height / planes, front + line / height % planes, y, x, down, across, tile - first});
      tile += down * across;
    }
  }
};

// The dropped bits of a rectangle of cells, with those outside the map counted as dropped.
struct CellWords {
  const uint32_t* words;
  int64_t pitch, group_stride;

  CellWords from(int64_t y, int64_t x) const { return {words + y * pitch + x, pitch, group_stride}; }
  const uint32_t* of_channel(int64_t channel) const { return words + (channel >> 5) * group_stride; }
};

// The words of a mask that drops whole maps, one for each group.
inline const uint32_t* map_words(const Mask& mask, int64_t row, int64_t group, int64_t groups) {
  return dropped_words(mask.flattened(), {row, 1, group, groups, {0, 0, 0}, {1, 1, 1}});
}

// For the channels from `first`, a multiple of 32 that counts as channel 0, to `last`. Valid until this thread's next
// call.
inline CellWords cell_words(const Mask* mask, const Maps& maps, int64_t row, int64_t z, int64_t top, int64_t left,
                            int64_t height, int64_t width, int64_t first, int64_t last) {
  const int64_t y0 = std::max<int64_t>(top, 0), lines = std::min(top + height, maps.height) - y0;
  const int64_t x0 = std::max<int64_t>(left, 0), cells = std::min(left + width, maps.width) - x0;
  const bool by_channel = mask && !mask->coupled, by_cell = mask && !mask->whole_map();
  const int64_t group = by_channel ? first / 32 : 0, groups = by_channel ? ceil_div(last - first, 32) : 1;

  thread_local Scratch<uint32_t> scratch;
  uint32_t* const words = scratch.get(groups * height * width);
  std::fill_n(words, groups * height * width, ~0u);
  const CellWords result{words, width, groups > 1 ? height * width : 0};
  if (lines <= 0 || cells <= 0) return result;

  const uint32_t* from = nullptr;
  if (by_cell) {
    from = dropped_words(*mask, {row, 1, group, groups, {z, y0, x0}, {1, lines, cells}});
  } else if (mask) {
    from = map_words(*mask, row, group, groups);
  }
  for (int64_t g = 0; g < groups; ++g)
    for (int64_t y = 0; y < lines; ++y) {
      uint32_t* const to = words + (g * height + y0 - top + y) * width + x0 - left;
      by_cell ? std::copy_n(from + (g * lines + y) * cells, cells, to) : std::fill_n(to, cells, from ? from[g] : 0u);
    }
  return result;
}

// Transformed tiles, as (runs of channels, points, tiles, channels of a run).
struct Transformed {
  float* data;
  int64_t point_step, pitch;
  int64_t run_bits = 62, run_step = 0;  // a run has 2^run_bits channels

  float* at(int64_t tile, int64_t channel) const {
    const int64_t run = channel >> run_bits;
    return data + run * run_step + tile * pitch + (channel - (run << run_bits));
  }
};

// `Tile` gives kIn, kPoints, kStep and `input`. Kept values are not scaled: that is left to the product.
//
// The transform goes down each column of pixels, into a small ring from which neighbouring tiles share their common
// columns, and then along the ring.
template <class Tile>
class TileReader {
  static constexpr int kIn = Tile::kIn, kPoints = Tile::kPoints, kStep = Tile::kStep;
  static constexpr int kShared = std::max(kIn - kStep, 0);    // lines or columns that neighbouring tiles have in common
  static constexpr int64_t kChunk = kIn == 1 ? 1 << 30 : 64;  // channels in the ring, which one tap does without

 public:
  TileReader(const Maps& maps, int64_t z_stride, int64_t pad_z, int64_t pad_y, int64_t pad_x, const Mask* mask)
      : maps_(maps), z_stride_(z_stride), pad_z_(pad_z), pad_y_(pad_y), pad_x_(pad_x), mask_(mask) {}

  // Channel `first`, a multiple of 32, becomes channel 0 of `to`. A last vector is filled up with zeros.
  // Returns the largest `magnitude` that a tile of several cells holds.
  __attribute__((noinline)) uint32_t read(const Patch& patch, int64_t first, int64_t last, const Transformed to) const {
    const int64_t top = patch.y * kStep - pad_y_, left = patch.x * kStep - pad_x_;
    const int64_t z = patch.z * z_stride_ - pad_z_;
    Words size{};
    const CellWords bits = cell_words(mask_, maps_, patch.row, z, top, left, (patch.height - 1) * kStep + kIn,
                                      (patch.width - 1) * kStep + kIn, first, last);
    const float* const image = maps_.plane(patch.row, z);
    alignas(64) float ring[kIn][kPoints][64];
    for (int64_t ty = 0; ty < patch.height; ++ty) {
      const float* lines[kIn];  // padding reads the nearest line, and its words zero it
      for (int y = 0; y < kIn; ++y)
        lines[y] =
            image + std::clamp<int64_t>(top + ty * kStep + y, 0, maps_.height - 1) * maps_.width * maps_.channels;
      for (int64_t from = first; from < last; from += kChunk) {
        const int64_t until = std::min(from + kChunk, last);
        for (int64_t tx = 0, slot = patch.slot + ty * patch.width; tx < patch.width; ++tx, ++slot) {
          for (size_t x = tx * kStep + (tx ? kShared : 0); x < size_t(tx * kStep + kIn); ++x) {
            const auto write = [&](int point, int64_t c, Floats t) SD_LAMBDA {
              store(kIn == 1 ? to.at(slot, c - first) : &ring[x % kIn][point][c - from], t);
            };
            read_column(lines, left + int64_t(x), bits.from(ty * kStep, x), first, from, until, size, write);
          }
          if (kIn > 1) transform_lines(ring, tx * kStep, slot, from - first, until - from, to);
        }
      }
    }
    return largest_lane(size);
  }

 private:
  template <class Write>
  SD_INLINE void read_column(const float* const (&lines)[kIn], int64_t x, CellWords bits, int64_t first, int64_t from,
                             int64_t until, Words& size, Write write) const {
    if (x < 0 || x >= maps_.width) {
      for (int64_t c = from; c < until; c += kLanes)
        for (int point = 0; point < kPoints; ++point) write(point, c, Floats{});
      return;
    }
    const int64_t pixel = x * maps_.channels, ahead = kStep * maps_.width * maps_.channels;
    for (int64_t group = from; group < until; group += 32) {
      Words words[kIn];
      SD_UNROLL
      for (int y = 0; y < kIn; ++y) {
        words[y] = splat<Words>(bits.of_channel(group - first)[y * bits.pitch]);
        if (y >= kShared)  // for the next line of tiles
          prefetch<kToL2>(lines[y], pixel + group + ahead), prefetch<kToL2>(lines[y], pixel + group + ahead + 16);
      }
      Words lanes = lane_bits<kLanes>(0);
      const auto vector = [&](int64_t c, int64_t count) SD_LAMBDA {
        Floats d[kIn], t[kPoints];
        SD_UNROLL
        for (int y = 0; y < kIn; ++y) {
          d[y] = zero_where<kLanes>(words[y] & lanes, load_some(lines[y] + (pixel + c), count));
          if (kIn > 1) size = larger(size, magnitude(d[y]));
        }
        Tile::input(d, t);
        SD_UNROLL
        for (int point = 0; point < kPoints; ++point) write(point, c, t[point]);
        lanes <<= kLanes;
      };
      const int64_t end = std::min(group + 32, until);
      int64_t c = group;
      for (; c + kLanes <= end; c += kLanes) vector(c, kLanes);
      if (c < end) vector(c, end - c);
    }
  }

  static SD_INLINE void transform_lines(const float (&ring)[kIn][kPoints][64], size_t left, int64_t slot, int64_t first,
                                        int64_t count, const Transformed& to) {
    const float* columns[kIn];
    for (int x = 0; x < kIn; ++x) columns[x] = ring[(left + x) % kIn][0];
    for (int64_t c = 0; c < count; c += kLanes) {
      const float* point = to.at(slot, first + c);
      SD_UNROLL
      for (int y = 0; y < kPoints; ++y) {
        Floats d[kIn], t[kPoints];
        SD_UNROLL
        for (int x = 0; x < kIn; ++x) d[x] = load<Floats>(columns[x] + y * 64 + c);
        Tile::input(d, t);
        SD_UNROLL
        for (int x = 0; x < kPoints; ++x, point = beyond(point, to.point_step)) {
          asm("" : "+r"(point));  // or GCC works out every point's offset beforehand, and spills them
          store(const_cast<float*>(point), t[x]);
        }
      }
    }
  }

  const Maps maps_;
  const int64_t z_stride_, pad_z_, pad_y_, pad_x_;
  const Mask* const mask_;
};

}  // namespace structdrop
