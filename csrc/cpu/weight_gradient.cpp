// The weight gradient of the fused convolution: its algorithm, with the weight and output transforms transposed.
//
// A block of tiles is read through the mask, and so is the output's gradient. At each point their product, summed
// over the tiles, is the gradient of the transformed weights. It goes back to taps at once, while it is in the cache.
#include "gemm.h"
#include "patches.h"

namespace structdrop {
namespace {

constexpr int64_t kRun = std::max(kPanel, 32);  // input channels between two transforms back to taps
constexpr int64_t kMostTiles = 128;             // in a block
constexpr int64_t kMostParts = 32, kMostPartialSums = 1 << 20;

template <class Tile>
class WeightGradient {
  static constexpr int kTaps = Tile::kTaps, kPoints = Tile::kPoints, kAllPoints = kPoints * kPoints;

  struct Upstream {
    static constexpr int kIn = Tile::kOut, kStep = Tile::kOut, kPoints = Tile::kPoints;
    static SD_INLINE void input(const Floats* y, Floats* m) { Tile::output_transposed(y, m); }
  };

 public:
  explicit WeightGradient(const Conv& job)
      : job_(job),
        tiling_(job.y, Tile::kOut),
        inputs_(job.x, job.pad_y, job.pad_x, job.mask),
        upstream_(job.y, 0, 0, nullptr),
        columns_(round_up(job.x.channels, kLanes)),
        size_(job.y.channels * kTaps * kTaps * columns_) {
    for (int64_t row = 0; row < job.y.rows; ++row) tiling_.rows.push_back(row);
  }

  // Parts of the tiles are summed apart, and then added in order. Only the shapes decide on them, so that threads
  // change no bit. Threads that are left over share out the output channels.
  Status run(int64_t threads) const {
    const int64_t tiles = tiling_.tiles(), blocks = ceil_div(tiles, kMostTiles),
                  slabs = ceil_div(job_.y.channels, kSlab);
    int64_t parts = 1;
    while (2 * parts <= std::min({blocks, kMostParts, kMostPartialSums / size_})) parts *= 2;
    const int64_t shares = std::min(slabs, ceil_div(threads, parts));

    // Sums are (output channels, taps, input channels), as a channels-last weight is, which then holds the first part.
    const Weights& w = job_.weights;
    const bool in_place = w.in_step == 1 && w.out_step == kTaps * kTaps * columns_ && columns_ == job_.x.channels &&
                          (kTaps == 1 || (w.x_step == columns_ && w.y_step == kTaps * columns_));
    float* const others = shared_scratch.get((parts - in_place) * size_);
    const auto sums_of = [&](int64_t part) { return part < in_place ? w.data : others + (part - in_place) * size_; };

    const Status status = parallel_for(parts * shares, threads, [&](int64_t item) {
      const int64_t part = item / shares, share = item % shares;
      const int64_t first = edge_of(part, parts, tiles), count = edge_of(part + 1, parts, tiles) - first;
      const int64_t own = ceil_div(count, kMostTiles);
      for (int64_t block = 0; block < own; ++block)
        add_block(first + edge_of(block, own, count), first + edge_of(block + 1, own, count), slabs * share / shares,
                  slabs * (share + 1) / shares, sums_of(part), block == 0);
    });
    if (status != kOk || (in_place && parts == 1)) return status;
    return parallel_for(job_.y.channels, threads, [&](int64_t out) {
      const int64_t count = kTaps * kTaps * columns_;
      float* const total = sums_of(0) + out * count;
      for (int64_t part = 1; part < parts; ++part) {
        const float* const more = sums_of(part) + out * count;
        for (int64_t i = 0; i < count; i += kLanes) store(total + i, load<Floats>(total + i) + load<Floats>(more + i));
      }
      for (int64_t in = 0; in < job_.x.channels && !in_place; ++in)
        for (int tap = 0; tap < kTaps * kTaps; ++tap)
          store(w.data + out * w.out_step + in * w.in_step + tap / kTaps * w.y_step + tap % kTaps * w.x_step,
                total[tap * columns_ + in]);
    });
  }

 private:
  void add_block(int64_t first, int64_t last, int64_t first_slab, int64_t last_slab, float* sums, bool fresh) const {
    const int64_t tiles = last - first, run = std::min(kRun, columns_),
                  slab_rows = std::min<int64_t>(kSlab, job_.y.channels);
    const int64_t in_pitch = std::min<int64_t>(kPanel, columns_), in_step = odd_lines(tiles * in_pitch);
    const int64_t up_pitch = odd_lines(slab_rows), up_step = odd_lines(tiles * up_pitch);
    const int64_t product_step = odd_lines(slab_rows * run),
                  in_size = ceil_div(columns_, kPanel) * kAllPoints * in_step;
    float* const scratch = block_scratch.get(in_size + kAllPoints * (up_step + product_step));
    const Transformed in{scratch, in_step, in_pitch, __builtin_ctz(kPanel), kAllPoints * in_step};
    const Transformed up{scratch + in_size, up_step, up_pitch};
    float* const products = up.data + kAllPoints * up_step;

    tiling_.each_patch(first, last, [&](const Patch& patch) { inputs_.read(patch, 0, job_.x.channels, in); });
    for (int64_t slab = first_slab; slab < last_slab; ++slab) {
      const int64_t out = slab * kSlab, rows = std::min<int64_t>(kSlab, job_.y.channels - out);
      tiling_.each_patch(first, last, [&](const Patch& patch) { upstream_.read(patch, out, out + rows, up); });
      for (int64_t column = 0; column < columns_; column += run) {
        const int64_t width = std::min(run, columns_ - column);
        for (int64_t point = 0; point < kAllPoints; ++point)
          for (int64_t c = 0; c < width; c += kPanel)
            multiply_transposed({up.data + point * up_step, up_pitch}, rows,
                                {in.at(0, column + c) + point * in_step, in_pitch}, tiles, width - c,
                                {products + point * product_step + c, run}, up_step, in_step);
        add_taps({products, run}, product_step, rows, width, sums + out * kTaps * kTaps * columns_ + column, fresh);
      }
    }
  }

  __attribute__((noinline)) void add_taps(Matrix<const float> products, int64_t step, int64_t rows, int64_t width,
                                          float* sums, bool fresh) const {
    const float gain = job_.mask ? float(job_.mask->scale_of(0)) : 1;
    const int64_t columns = columns_;
    for (int64_t row = 0; row < rows; ++row, sums += kTaps * kTaps * columns)
      for (int64_t c = 0; c < width; c += kLanes) {
        const float* const from = products.data + row * products.pitch + c;
        transform_tile<kPoints, kTaps, Tile::weight_transposed>(
            [&](int y, int x) SD_LAMBDA { return load<Floats>(from + (y * kPoints + x) * step); },
            [&](int y, int x, Floats g) SD_LAMBDA {
              float* const to = sums + (y * kTaps + x) * columns + c;
              prefetch(to, 2 * kTaps * kTaps * columns);
              store(to, fresh ? g * gain : g * gain + load<Floats>(to));
            });
      }
  }

  const Conv job_;
  Tiling tiling_;
  const TileReader<Tile> inputs_;
  const TileReader<Upstream> upstream_;
  const int64_t columns_;  // the input channels, padded to whole vectors
  const int64_t size_;     // of one part's sums
};

}  // namespace

// The mask has one sample.
SD_EXPORT int sd_conv_weight_gradient(const Conv* job, int64_t threads) {
  return guarded([&] {
    return with_algorithm(job->taps, job->stride,
                          [&](auto tile) { return WeightGradient<decltype(tile)>(*job).run(threads); });
  });
}

}  // namespace structdrop
