// Transforms a convolution's weights and lays them out for the micro-kernel.
#include "gemm.h"
#include "tiles.h"

namespace structdrop {

struct Weights {
  const float* data;
  int64_t out_channels, in_channels, taps, stride;
  int64_t steps[4];  // of `data`, in floats
};

namespace {

template <class Tile>
PackedLayout layout_of(const Weights& w) {
  return {Tile::kPoints * Tile::kPoints, w.in_channels, w.out_channels};
}

template <class Tile>
Status pack(const Weights& w, float* packed, int64_t threads) {
  const PackedLayout layout = layout_of<Tile>(w);
  return parallel_for(layout.width / kPanel, threads, [&](int64_t panel) {
    const int64_t slab = panel * kPanel / kSlab, point_step = layout.slab_width(slab) * layout.depth;
    float* to = packed + layout.offset(slab, 0) + panel * kPanel % kSlab * layout.depth;

    // Points lie a power of two apart, and would evict each other from the cache: gather a run of each, then copy it.
    float runs[Tile::kPoints * Tile::kPoints][4 * kPanel];
    for (int64_t first_in = 0; first_in < layout.depth; first_in += 4, to += 4 * kPanel) {
      for (int at = 0; at < 4 * kPanel; at += kLanes) {
        const int64_t in = first_in + at / kPanel, out = panel * kPanel + at % kPanel;
        const int64_t lanes = in < w.in_channels ? std::min<int64_t>(kLanes, w.out_channels - out) : 0;
        float taps[Tile::kTaps][Tile::kTaps][kLanes] = {};
        for (int64_t lane = 0; lane < lanes; ++lane) {
          const float* const from = w.data + (out + lane) * w.steps[0] + in * w.steps[1];
          for (int y = 0; y < Tile::kTaps; ++y)
            for (int x = 0; x < Tile::kTaps; ++x)
              taps[y][x][lane] = load<float>(from + y * w.steps[2] + x * w.steps[3]);
        }
        transform_tile<Tile::kTaps, Tile::kPoints, Tile::weight>(
            [&](int y, int x) { return load<Floats>(taps[y][x]); },
            [&](int y, int x, Floats u) { store(runs[y * Tile::kPoints + x] + at, u); });
      }
      for (int64_t point = 0; point < layout.points; ++point)
        std::memcpy(to + point * point_step, runs[point], sizeof runs[point]);
    }
  });
}

}  // namespace

SD_EXPORT int64_t sd_packed_size(const Weights* w) {
  return with_algorithm(w->taps, w->stride, [&](auto tile) { return layout_of<decltype(tile)>(*w).size(); });
}

SD_EXPORT int sd_pack(const Weights* w, float* packed, int64_t threads) {
  return with_algorithm(w->taps, w->stride, [&](auto tile) { return pack<decltype(tile)>(*w, packed, threads); });
}

}  // namespace structdrop
