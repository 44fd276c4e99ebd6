// The weight gradient of the fused convolution: its algorithm, with the weight and output transforms transposed.
//
// A block of tiles is read through the mask, and so is the output's gradient. At each point their product, summed
// over the tiles, is the gradient of the transformed weights. It goes back to taps at once, while it is in the cache.
// Winograd takes the 3x3 taps of one depth at a time. Any other tap is a 1x1 convolution of the shifted input.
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
  // For the taps from (z, y, x) on that one tile covers.
  WeightGradient(const Conv& job, int64_t z, int64_t y, int64_t x)
      : job_(job),
        weights_(job.weights + z * job.tap_steps[0] + y * job.tap_steps[1] + x * job.tap_steps[2]),
        tiling_(job.y, planes_before(0, z), std::min(planes_before(job.x.depth, z), job.y.depth), Tile::kOut),
        inputs_(job.x, job.stride[0], job.padding[0] - z, job.padding[1] - y, job.padding[2] - x, job.mask),
        upstream_(job.y, 1, 0, 0, 0, nullptr),
        columns_(round_up(job.x.channels, kLanes)),
        size_(job.y.channels * kTaps * kTaps * columns_) {}

  // Parts of the tiles are summed apart, and then added in order. Only the shapes decide on them, so that threads
  // change no bit. Threads that are left over share out the output channels.
  Status run(int64_t threads) {
    const int64_t tiles = tiling_.tiles(), blocks = ceil_div(tiles, kMostTiles),
                  slabs = ceil_div(job_.y.channels, kSlab);
    int64_t parts = 1;
    while (2 * parts <= std::min({blocks, kMostParts, kMostPartialSums / size_})) parts *= 2;
    const int64_t shares = std::min(slabs, ceil_div(threads, parts));

    // Sums are (output channels, taps, input channels), as a channels-last weight is, which then holds the first part.
    const int64_t out_step = job_.out_step, in_step = job_.in_step, *const steps = job_.tap_steps;
    const bool in_place = in_step == 1 && out_step == kTaps * kTaps * columns_ && columns_ == job_.x.channels &&
                          (kTaps == 1 || (steps[2] == columns_ && steps[1] == kTaps * columns_));
    float* const others = shared_scratch.get((parts - in_place) * size_);
    const auto sums_of = [&](int64_t part) { return part < in_place ? weights_ : others + (part - in_place) * size_; };

    if (!tiles) std::fill_n(sums_of(0), size_, 0.f);
    const Status status = parallel_for(parts * shares, threads, [&](int64_t item) {
      const int64_t part = item / shares, share = item % shares;
      const int64_t first = edge_of(part, parts, tiles), count = edge_of(part + 1, parts, tiles) - first;
      const int64_t own = ceil_div(count, kMostTiles);
      for (int64_t block = 0; block < own; ++block)
        add_block(first + edge_of(block, own, count), first + edge_of(block + 1, own, count), slabs * share / shares,
                  slabs * (share + 1) / shares, sums_of(part), block == 0);
    });
    if (status != kOk || (in_place && parts == 1 && kTaps == 1)) return status;
    return parallel_for(job_.y.channels, threads, [&](int64_t out) {
      const int64_t count = kTaps * kTaps * columns_;
      float* const total = sums_of(0) + out * count;
      for (int64_t part = 1; part < parts; ++part) {
        const float* const more = sums_of(part) + out * count;
        for (int64_t i = 0; i < count; i += kLanes) store(total + i, load<Floats>(total + i) + load<Floats>(more + i));
      }
      for (int tap = 0; tap < kTaps * kTaps; ++tap) {
        Words size{};
        for (int64_t c = 0; c < columns_; c += kLanes)
          size = larger(size, magnitude(load<Floats>(total + tap * columns_ + c)));
        raise(largest_sums_[tap], largest_lane(size));
      }
      for (int64_t in = 0; in < job_.x.channels && !in_place; ++in)
        for (int tap = 0; tap < kTaps * kTaps; ++tap)
          store(weights_ + out * out_step + in * in_step + tap / kTaps * steps[1] + tap % kTaps * steps[2],
                total[tap * columns_ + in]);
    });
  }

  // After `run`: whether an operand was not finite, or a product far larger than all the sums of some tap.
  bool is_uneven() const {
    const auto value = [](uint32_t bits) { return double(load<float>(&bits)); };
    const double product = value(largest_input_) * value(largest_upstream_) * (job_.mask ? job_.mask->scale_of(0) : 1);
    return std::any_of(largest_sums_, largest_sums_ + kTaps * kTaps, [&](uint32_t sum) {
      return sum >= kInfiniteBits || !(product <= kMostContrast * value(sum));
    });
  }

 private:
  static void raise(std::atomic<uint32_t>& largest, uint32_t bits) {
    for (uint32_t seen = largest; seen < bits && !largest.compare_exchange_weak(seen, bits);) continue;
  }

  // How many of the output's planes read, at the depth `tap`, an input plane before `z`.
  int64_t planes_before(int64_t z, int64_t tap) const {
    return ceil_div(std::max<int64_t>(z + job_.padding[0] - tap, 0), job_.stride[0]);
  }

  void add_block(int64_t first, int64_t last, int64_t first_slab, int64_t last_slab, float* sums, bool fresh) {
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

    tiling_.each_patch(first, last,
                       [&](const Patch& patch) { raise(largest_input_, inputs_.read(patch, 0, job_.x.channels, in)); });
    for (int64_t slab = first_slab; slab < last_slab; ++slab) {
      const int64_t out = slab * kSlab, rows = std::min<int64_t>(kSlab, job_.y.channels - out);
      tiling_.each_patch(first, last, [&](const Patch& patch) {
        raise(largest_upstream_, upstream_.read(patch, out, out + rows, up));
      });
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
  float* const weights_;
  const Tiling tiling_;
  const TileReader<Tile> inputs_;
  const TileReader<Upstream> upstream_;
  const int64_t columns_;  // the input channels, padded to whole vectors
  const int64_t size_;     // of one part's sums
  std::atomic<uint32_t> largest_input_{0}, largest_upstream_{0}, largest_sums_[kTaps * kTaps] = {};  // magnitudes
};

template <class Square, class Single>
Status weight_gradient(const Conv& job, int64_t threads) {
  for (int64_t z = 0; z < job.taps[0]; ++z) {
    if (job.taps[1] == 3 && job.taps[2] == 3) {
      WeightGradient<Square> square(job, z, 0, 0);
      if (const Status status = square.run(threads)) return status;
      if (!square.is_uneven()) continue;
    }
    for (int64_t tap = 0; tap < job.taps[1] * job.taps[2]; ++tap)
      if (const Status status = WeightGradient<Single>(job, z, tap / job.taps[2], tap % job.taps[2]).run(threads))
        return status;
  }
  return kOk;
}

}  // namespace

// The mask has one sample.
SD_EXPORT int sd_conv_weight_gradient(const Conv* job, int64_t threads) {
  return guarded([&] {
    return job->stride[2] == 1 ? weight_gradient<Winograd3, Pointwise<1>>(*job, threads)
                               : weight_gradient<Winograd3Stride2, Pointwise<2>>(*job, threads);
  });
}

}  // namespace structdrop
