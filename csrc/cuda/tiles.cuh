// How work is cut into tiles, one for each block.
//
// A pixel is one cell of one example, and a sample's pixels are numbered straight through its examples. A word holds
// the mask bits of a group of 32 channels at one pixel. A tile is a span of pixels, for a few groups of one sample.
#pragma once

#include "launch.cuh"

namespace structdrop {

constexpr int kWindowWords = 4096;              // the most that a block holds, halo included
constexpr int kLongestHalo = kWindowWords / 4;  // two blocks draw a halo, so it must be a small part of the window
constexpr int kSpanStep = 8;                    // spans start on a multiple of every vector width

// An axis of any length, along which a tile's offsets are divided up with one 32-bit multiplication.
struct Axis {
  // Offsets are smaller than this, so they pass the end of a longer axis once at most.
  static constexpr int64_t kLongest = 1 << 15;

  int64_t length;
  uint32_t reciprocal;  // of the length cut to kLongest, in 31 bits

  static Axis of(int64_t length) { return {length, uint32_t(ceil_div(int64_t{1} << 31, lesser(length, kLongest)))}; }

  // `at / length`, for `at` under 2 * kLongest.
  SD_DEVICE int divide(uint32_t at) const { return int(__umulhi(2 * at, reciprocal)); }
};

// A place along an axis, from which offsets count.
struct Cursor {
  Axis axis;
  int64_t lap, at;
  uint32_t near;  // as far from the end of the cut axis as `at` is from the end of the whole one

  SD_DEVICE Cursor(const Axis& along, int64_t index)
      : axis(along),
        lap(int64_t(uint64_t(index) / uint64_t(along.length))),
        at(index - lap * along.length),
        near(uint32_t(lesser(along.length, Axis::kLongest) - lesser(along.length - at, Axis::kLongest))) {}

  // How often `offset` steps pass the end of the axis, and the low 32 bits of where they arrive.
  SD_DEVICE int laps(int offset) const { return axis.divide(near + offset); }
  SD_DEVICE uint32_t place(int offset) const { return uint32_t(at) + offset - laps(offset) * uint32_t(axis.length); }
};

// Tells in 32 bits whether an offset from a cursor arrives within the first `count` places of its axis.
struct Prefix {
  int before, after;  // the limit on the offset before the first lap, and on the place after it

  SD_DEVICE Prefix(const Cursor& cursor, int64_t count)
      : before(int(greater(0, lesser(count - cursor.at, Axis::kLongest)))), after(int(lesser(count, Axis::kLongest))) {}

  SD_DEVICE bool holds(const Cursor& cursor, int offset) const {
    return (offset < before) | ((cursor.laps(offset) != 0) & (cursor.place(offset) < uint32_t(after)));
  }
};

struct Extents {
  int64_t samples, examples, channels, cells;
};

struct Tiling {
  int64_t samples, pixels, channels;  // of the whole job
  Axis cells;
  int64_t spans, group_tiles;
  int span, groups;  // of a full tile
  int lead;          // pixels before the span, from which boxes reach into it

  int64_t blocks() const { return spans * samples * group_tiles; }

  // Tiles have `wanted_groups` if their halo allows it, and up to `most_groups` if there are few pixels.
  static Tiling of(const Extents& job, int64_t halo, int wanted_groups, int most_groups) {
    constexpr int64_t kEnoughBlocks = 2048;
    const int64_t pixels = job.examples * job.cells, all_groups = ceil_div(job.channels, 32);
    const int64_t lead = round_up(halo, kSpanStep);
    // From one to eight words for each thread, so that a small job still reaches every multiprocessor.
    const int64_t depth = greater(1, lesser(8, job.samples * pixels * all_groups / (kEnoughBlocks * kThreads)));
    const int64_t words = depth * kThreads;

    int64_t groups = lesser(greater(wanted_groups, words / (lead + pixels)), most_groups);
    if (lead) groups = lesser(groups, kLongestHalo / lead);
    const int64_t group_tiles = ceil_div(all_groups, groups);
    groups = ceil_div(all_groups, group_tiles);

    const int64_t room = greater(words / groups, lesser((depth + 2) * lead, kWindowWords / groups)) - lead;
    const int64_t step = room >= 128 ? 32 : kSpanStep;  // long spans start on whole memory sectors
    const int64_t span = lesser(greater(room / step * step, kSpanStep), round_up(pixels, kSpanStep));
    const Axis cells = Axis::of(job.cells);
    return {job.samples, pixels, job.channels, cells, ceil_div(pixels, span), group_tiles,
            int(span),   int(groups), int(lead)};
  }
};

// This block's tile. Groups vary fastest and samples next, so blocks that share a cache line or an input run together.
struct Tile {
  uint32_t sample, span_number, group_number;
  int span, full_groups;  // of a full tile
  int pixels, channels;

  SD_DEVICE explicit Tile(const Tiling& tiling) : span(tiling.span), full_groups(tiling.groups) {
    const uint32_t group_tiles = uint32_t(tiling.group_tiles), samples = uint32_t(tiling.samples);
    const uint32_t rest = blockIdx.x / group_tiles;
    group_number = blockIdx.x % group_tiles;
    sample = rest % samples;
    span_number = rest / samples;
    pixels = int(lesser(span, tiling.pixels - first_pixel()));
    channels = int(lesser(32 * full_groups, tiling.channels - 32 * first_group()));
  }

  SD_DEVICE int64_t first_pixel() const { return int64_t{span_number} * uint32_t(span); }
  SD_DEVICE int64_t first_group() const { return int64_t{group_number} * uint32_t(full_groups); }
  SD_DEVICE int groups() const { return (channels + 31) / 32; }
};

}  // namespace structdrop
