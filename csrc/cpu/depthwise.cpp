// Depthwise convolution and pooling. A thread takes a band of a few channels, which stays in the cache; the layer
// before may compute it right there.
#include "gemm.h"
#include "kernel.h"

namespace structdrop {
namespace {

constexpr int kBand = std::max(kPanel, 32);  // channels
constexpr int kMostCells = 8;
constexpr int64_t kBandFloats = 48 << 10;

struct Line {
  const float *in, *weights, *shift, *residual;
  float* out;
  const int64_t* offsets;  // of each tap
  int64_t taps, in_step, out_step, channels;
  Clamp clamp;
};

// kCells neighbouring outputs, whose inputs lie kStride cells apart; or `in_step` floats, if that is 0.
template <int kCells, int kStride, bool kMaximum>
void reduce_cells(const Line& line) {
  const int64_t step = kStride ? kStride * kBand : line.in_step;
  for (int64_t c = 0; c < line.channels; c += kLanes) {
    Floats sums[kCells];
    const Floats shift = load<Floats>(line.shift + c);
    SD_UNROLL
    for (int i = 0; i < kCells; ++i) sums[i] = kMaximum ? splat<Floats>(-kInfinity) : shift;
    for (int64_t tap = 0; tap < line.taps; ++tap) {
      const float* const in = line.in + line.offsets[tap] + c;
      const Floats weight = load<Floats>(line.weights + tap * kBand + c);
      SD_UNROLL
      for (int i = 0; i < kCells; ++i) {
        const Floats v = load<Floats>(in + i * step);
        sums[i] = kMaximum ? (v > sums[i] || v != v ? v : sums[i]) : sums[i] + v * weight;
      }
    }
    const auto write = [&](int64_t lanes) SD_LAMBDA {
      SD_UNROLL
      for (int i = 0; i < kCells; ++i) {
        if (kMaximum) sums[i] = sums[i] * load<Floats>(line.weights + c) + shift;
        if (line.residual) sums[i] += load_some(line.residual + i * line.out_step + c, lanes);
        store_some(line.out + i * line.out_step + c, line.clamp(sums[i]), lanes);
      }
    };
    c + kLanes <= line.channels ? write(kLanes) : write(line.channels - c);
  }
}

class Depthwise final : public Kernel {
 public:
  using Kernel::Kernel;

  int64_t packed_floats() const override { return pack_pieces() * cells_of(layer_.taps) * kBand; }
  int64_t pack_pieces() const override { return ceil_div(layer_.out_channels, kBand); }

  // As (bands, taps, channels), with the epilogue's scale in it.
  void pack(int64_t band) const override {
    const Layer& l = layer_;
    const int64_t taps = cells_of(l.taps), first = band * kBand;
    const float share = l.kind == Layer::kAverage ? 1.f / float(taps) : 1;
    for (int64_t c = 0; c < kBand; ++c)
      for (int64_t tap = 0; tap < taps; ++tap) {
        float& to = packed_[(band * taps + tap) * kBand + c];
        to = first + c < l.out_channels ? epilogue_.scale[first + c] * share : 0;
        if (first + c < l.out_channels && l.weight != kAbsent)
          to *= pipeline_.tensors[l.weight][(first + c) * l.out_step + tap * l.tap_step];
      }
  }

 private:
  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override {
    const Layer& l = layer_;
    // Four lines at least, or most of a band would be its halo.
    const int64_t grid[] = {ceil_div(l.out[0], spread_[0]), ceil_div(l.out[1], spread_[1]),
                            ceil_div(l.out[2], spread_[2])};
    const int64_t cells =
        std::max(kBandFloats / (kBand * cells_of(l.stride)), grid[1] > 1 ? 4 * std::min<int64_t>(grid[2], 256) : 1);
    const int64_t bands = pack_pieces(), all = int64_t(rows.size()) * cells_of(l.out) * bands;
    const Blocks blocks(
        std::move(rows), grid, residues_,
        threads > 1 ? std::clamp<int64_t>(all / (2 * threads), std::min<int64_t>(cells, 192), cells) : cells, threads);
    return in_pieces(blocks.count() * bands, threads, [&](int64_t piece) {
      thread_local std::vector<Box> boxes;
      blocks.boxes(piece / bands, boxes);
      for (const Box& box : boxes) run_band(group, box, piece % bands);
    });
  }

  void run_band(const Group& group, Box box, int64_t band) const {
    const Layer& l = layer_;
    const int64_t channels = l.out_channels, first = band * kBand, last = std::min(first + kBand, channels),
                  taps = cells_of(l.taps);
    Stage stage{box, {spread_[0], spread_[1], spread_[2]}, first, last, nullptr, kBand};
    int64_t gaps[3];  // between two taps, in the stage
    for (int a = 0; a < 3; ++a) {
      gaps[a] = l.dilation[a] / spread_[a], box.extent[a] = std::min(box.extent[a], outputs(box, a) - box.start[a]);
      if (box.extent[a] < 1) return;
      box.start[a] = box.start[a] * spread_[a] + box.residue[a];
      stage.box.start[a] = box.start[a] * l.stride[a] - l.padding[a];
      stage.box.extent[a] = (box.extent[a] - 1) * l.stride[a] + (l.taps[a] - 1) * gaps[a] + 1;
    }
    thread_local Scratch<float> scratch;
    stage.data = scratch.get(stage.box.cells() * kBand);
    fill(group, stage, l.kind == Layer::kMaximum ? -kInfinity : 0);
    thread_local std::vector<int64_t> offsets;
    offsets.clear();
    each_line({0, {}, {l.taps[0], l.taps[1], 1}}, [&](int64_t z, int64_t y) {
      for (int64_t x = 0; x < l.taps[2]; ++x)
        offsets.push_back(stage.cell(z * gaps[0], y * gaps[1], x * gaps[2]) - stage.data);
    });

    float* const out = result(group, box.row);
    const float* const added = residual(group, box.row);
    Line line{nullptr, packed_ + band * taps * kBand, &epilogue_.shift[first], nullptr, nullptr, offsets.data(),
              taps, l.stride[2] * kBand, spread_[2] * channels, last - first, Clamp(epilogue_.activation)};
    each_line(box, [&](int64_t z, int64_t y) {
      const int64_t start =
          (((box.start[0] + z * spread_[0]) * l.out[1] + box.start[1] + y * spread_[1]) * l.out[2] + box.start[2]) *
              channels +
          first;
      for (int64_t x = 0, width = box.extent[2], runs = ceil_div(width, kMostCells); x < width; --runs) {
        const int64_t count = width - x > 4 * kMostCells ? kMostCells : ceil_div(width - x, runs);
        line.in = stage.cell(z * l.stride[0], y * l.stride[1], x * l.stride[2]);
        line.out = out + start + x * line.out_step, line.residual = added ? added + start + x * line.out_step : nullptr;
        with_count<kMostCells>(count, [&](auto cells) SD_LAMBDA {
          if (l.kind == Layer::kMaximum) return reduce_cells<cells(), 0, true>(line);
          l.stride[2] == 1 ? reduce_cells<cells(), 1, false>(line) : reduce_cells<cells(), 0, false>(line);
        });
        x += count;
      }
      if (!Clamp::covers(epilogue_.activation))
        epilogue_.activate(out + start, line.out_step, box.extent[2], first, last);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> make_depthwise(const Layer& layer, const Pipeline& pipeline) {
  return std::make_unique<Depthwise>(layer, pipeline);
}

}  // namespace structdrop
