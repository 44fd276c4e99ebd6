// Layers with no taps: a prologue and a sum on their own, and the moments of a map's channels.
#include <cmath>

#include "kernel.h"

namespace structdrop {
namespace {

// Its epilogue has no affine and no row mask.
class Map final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override {
    const Layer& l = layer_;
    const int64_t channels = l.out_channels;
    const int64_t cells = std::clamp<int64_t>((16 << 10) / channels, 1, 2048);
    const Blocks blocks = blocks_of(group, std::move(rows), l.out, cells, threads);
    return in_pieces(blocks.count(), threads, [&](int64_t block) {
      thread_local std::vector<Box> boxes;
      blocks.boxes(block, boxes);
      for (Box box : boxes)  // a plane of a box is one run of memory, since only a single line is ever cut
        for (int64_t planes = std::exchange(box.extent[0], 1); planes--; ++box.start[0]) {
          const int64_t start = ((box.start[0] * l.out[1] + box.start[1]) * l.out[2] + box.start[2]) * channels;
          const int64_t size = box.cells() * channels;
          float* const out = result(group, box.row) + start;
          fill(group, {box, {1, 1, 1}, 0, channels, out, channels});
          const float* const added = residual(group, box.row);
          const Clamp clamp(epilogue_.activation);
          for (int64_t i = 0; i < size && (added || epilogue_.activation); i += kLanes)
            store_some(
                out + i,
                clamp(load_some(out + i, size - i) + (added ? load_some(added + start + i, size - i) : Floats{})),
                size - i);
          epilogue_.activate(out, channels, box.cells(), 0, channels);
        }
    });
  }
};

// Each row's mean by channel; or a scale and then a shift by channel, which normalise each group of channels.
// It has one source and no prologue. The pieces depend on the map alone, so the threads change no bit.
class MapMoments final : public Kernel {
  static constexpr int64_t kRun = 256;  // cells that are summed in float

 public:
  using Kernel::Kernel;

 private:
  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override {
    const Layer& l = layer_;
    const int64_t channels = l.in_channels, cells = cells_of(l.in), count = int64_t(rows.size());
    const int64_t pieces = std::clamp<int64_t>(cells * channels >> 16, 1, std::min<int64_t>(cells, 64));
    std::vector<double> sums(count * pieces * 2 * channels);
    const int64_t done = in_pieces(count * pieces, threads, [&](int64_t item) {
      const float* const map = row_of(l.inputs->place, group, rows[item / pieces], cells * channels);
      const int64_t last = edge_of(item % pieces + 1, pieces, cells);
      for (int64_t cell = edge_of(item % pieces, pieces, cells); cell < last; cell += kRun) {
        const auto add = l.kind == Layer::kMean ? add_run<false> : add_run<true>;
        add(map + cell * channels, std::min(kRun, last - cell), channels, &sums[item * 2 * channels]);
      }
    });
    const int64_t finished = in_pieces(count, threads, [&](int64_t at) {
      double* const total = &sums[at * pieces * 2 * channels];
      for (int64_t piece = 1; piece < pieces; ++piece)
        for (int64_t c = 0; c < 2 * channels; ++c) total[c] += total[piece * 2 * channels + c];
      float* const out = result(group, rows[at]);
      const double share = 1 / double(cells);
      for (int64_t c = 0; c < channels && l.kind == Layer::kMean; ++c) out[c] = float(total[c] * share);
      for (int64_t first = 0, size = channels / l.groups; first < channels && l.kind != Layer::kMean; first += size) {
        double mean = 0, square = 0;
        for (int64_t c = first; c < first + size; ++c)
          mean += total[c] * share / size, square += total[channels + c] * share / size;
        const double variance = square - mean * mean, scale = 1 / std::sqrt((variance < 0 ? 0 : variance) + l.eps);
        std::fill_n(out + first, size, float(scale)), std::fill_n(out + channels + first, size, float(-mean * scale));
      }
    });
    return finished < 0 ? -1 : done;
  }

  // Squares are of the differences from the run's first cell, so that a map far from 0 keeps its variance.
  template <bool kSquares>
  static void add_run(const float* map, int64_t cells, int64_t channels, double* totals) {
    thread_local Scratch<float> scratch;
    const int64_t padded = round_up(channels, kLanes);
    float *const sums = scratch.get(2 * padded), *const squares = sums + padded;
    std::fill_n(sums, 2 * padded, 0.f);
    const auto add = [&](int64_t cell, [[maybe_unused]] auto count) SD_LAMBDA {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Floats pivot = kSquares ? load_some(map + c, channels - c) : Floats{};
        Floats sum{}, square{};
        constexpr int kCount = decltype(count)::value;
        SD_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const Floats d = load_some(map + (cell + i) * channels + c, channels - c) - pivot;
          sum += d, square += d * d;
        }
        store(sums + c, load<Floats>(sums + c) + sum);
        if (kSquares) store(squares + c, load<Floats>(squares + c) + square);
      }
    };
    int64_t cell = 0;
    for (; cell + 8 <= cells; cell += 8) add(cell, std::integral_constant<int, 8>{});
    for (; cell < cells; ++cell) add(cell, std::integral_constant<int, 1>{});
    for (int64_t c = 0; c < channels; ++c) {
      const double pivot = kSquares ? map[c] : 0;
      totals[c] += sums[c] + cells * pivot;
      if (kSquares) totals[channels + c] += squares[c] + pivot * (2.0 * sums[c] + cells * pivot);
    }
  }
};

}  // namespace

std::unique_ptr<Kernel> make_map(const Layer& layer, const Pipeline& pipeline) {
  return std::make_unique<Map>(layer, pipeline);
}

std::unique_ptr<Kernel> make_moments(const Layer& layer, const Pipeline& pipeline) {
  return std::make_unique<MapMoments>(layer, pipeline);
}

}  // namespace structdrop
