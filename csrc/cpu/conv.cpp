// The fused convolution, in float32 and channels-last.
//
// A thread takes a block of tiles. It reads their inputs through BatchNorm, ReLU and the mask into the input transform,
// multiplies at each point, and writes the output transform through the epilogue. Scratch memory holds one block.
#include <limits>
#include <vector>

#include "gemm.h"
#include "tiles.h"
#include "words.h"

#define SD_LAMBDA __attribute__((always_inline))

namespace structdrop {

// out = relu(row_gain * (conv(mask(activation(x))) * scale + shift) + residual)
struct Conv {
  const float *x, *packed;
  float* out;
  int64_t taps, stride, pad_y, pad_x;
  int64_t in_rows, height, width, in_channels;  // output row r comes from input row r % in_rows
  int64_t rows, out_height, out_width, out_channels;
  Activation activation;
  const Mask* mask;                        // this and the pointers below may be null
  const float *scale, *shift, *row_gains;  // a row whose gain is 0 is not computed
  const float* residual;
  int64_t residual_rows, relu;
};

namespace {

constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

thread_local Scratch<float> block_scratch;

// The vector at `from`, of which only `lanes` floats exist if kPartial.
template <bool kPartial>
SD_INLINE Floats load_lanes(const float* from, int64_t lanes) {
  if (!kPartial) return load<Floats>(from);
  Floats v{};
  std::memcpy(&v, from, lanes * sizeof(float));
  return v;
}

// Asks for the same place in the next tile. A tile's lines lie too far apart for the hardware to foresee.
SD_INLINE void prefetch(const float* here, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(here) + ahead * sizeof(float)));
}

std::vector<float> padded(const void* values, int64_t count, float otherwise) {
  std::vector<float> result(round_up(count, kLanes), otherwise);
  if (values) std::memcpy(result.data(), values, count * sizeof(float));
  return result;
}

// An odd number of cache lines, so that rows this far apart do not compete for cache sets.
int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

template <class Tile>
class Convolution {
  static constexpr int kIn = Tile::kIn, kOut = Tile::kOut, kPoints = Tile::kPoints, kStep = Tile::kStep;

  // Tiles of one image that form a rectangle.
  struct Patch {
    int64_t row, y, x, height, width;
    int64_t slot;  // the first tile's place in its block
  };

  // A patch's dropped bits, with padding counted as dropped.
  struct PatchWords {
    const uint32_t* words;
    int64_t pitch, group_stride;
  };

 public:
  explicit Convolution(const Conv& job)
      : job_(job),
        layout_(kPoints * kPoints, job.in_channels, job.out_channels),
        tiles_y_(ceil_div(job.out_height, kOut)),
        tiles_x_(ceil_div(job.out_width, kOut)),
        pitch_(odd_lines(layout_.depth)),
        in_scale_(padded(job.activation.scale, job.in_channels, 1)),
        in_shift_(padded(job.activation.shift, job.in_channels, 0)),
        out_scale_(padded(job.scale, job.out_channels, 1)),
        out_shift_(padded(job.shift, job.out_channels, 0)) {
    for (int64_t row = 0; row < job.rows; ++row)
      (job.row_gains && job.row_gains[row] == 0 ? skipped_ : computed_).push_back(row);
  }

  Status run(int64_t threads) const {
    const int64_t tiles = int64_t(computed_.size()) * tiles_y_ * tiles_x_;
    const int64_t steps = ceil_div(tiles, kKernelRows);  // blocks are cut at whole micro-kernel calls
    int64_t blocks = ceil_div(steps, most_steps()), shares = 1;
    // With few blocks, threads share out each one's output channels, which also splits the weights among them.
    if (blocks && blocks < threads) shares = std::min(layout_.slabs(), threads / blocks);
    blocks = std::min(steps, round_up(blocks, ceil_div(threads, shares)));

    return parallel_for(blocks * shares + int64_t(skipped_.size()), threads, [&](int64_t item) {
      if (item >= blocks * shares) return write_skipped(skipped_[item - blocks * shares]);
      const int64_t block = item / shares, share = item % shares;
      const auto edge = [&](int64_t b) {
        return std::min(tiles, (steps / blocks * b + std::min(b, steps % blocks)) * kKernelRows);
      };
      run_block(edge(block), edge(block + 1), layout_.slabs() * share / shares, layout_.slabs() * (share + 1) / shares);
    });
  }

 private:
  // Each block reads all the weights once. Small weights stay in cache, and then so should the block; large ones come
  // from memory, which takes a large block to pay for.
  int64_t most_steps() const {
    const int64_t tile_bytes = layout_.points * (pitch_ + kSlab) * sizeof(float);
    const int64_t bytes = std::clamp<int64_t>(layout_.size() * sizeof(float) / 2, 256 << 10, 10 << 20);
    return std::clamp<int64_t>(bytes / tile_bytes / kKernelRows, 4, 20);
  }

  template <class Visit>
  void each_patch(int64_t first, int64_t last, Visit visit) const {
    for (int64_t tile = first; tile < last;) {
      const int64_t line = tile / tiles_x_, x = tile % tiles_x_, y = line % tiles_y_;
      const int64_t width = std::min(tiles_x_ - x, last - tile);
      const int64_t height = width < tiles_x_ ? 1 : std::min(tiles_y_ - y, (last - tile) / tiles_x_);
      visit(Patch{computed_[line / tiles_y_], y, x, height, width, tile - first});
      tile += height * width;
    }
  }

  void run_block(int64_t first, int64_t last, int64_t first_slab, int64_t last_slab) const {
    const int64_t tiles = last - first, in_step = odd_lines(tiles * pitch_), out_step = odd_lines(tiles * kSlab);
    float* const inputs = block_scratch.get(layout_.points * (in_step + out_step));
    float* const products = inputs + layout_.points * in_step;

    each_patch(first, last, [&](const Patch& patch) { read_patch(patch, inputs, in_step); });
    for (int64_t slab = first_slab; slab < last_slab; ++slab) {
      for (int64_t point = 0; point < layout_.points; ++point)
        multiply(inputs + point * in_step, pitch_, tiles, job_.packed + layout_.offset(slab, point), layout_.depth,
                 layout_.slab_width(slab), products + point * out_step);
      each_patch(first, last, [&](const Patch& patch) { write_patch(patch, slab, products, out_step); });
    }
  }

  PatchWords patch_words(const Patch& patch) const {
    const int64_t top = patch.y * kStep - job_.pad_y, height = (patch.height - 1) * kStep + kIn;
    const int64_t left = patch.x * kStep - job_.pad_x, width = (patch.width - 1) * kStep + kIn;
    const int64_t y0 = std::max<int64_t>(top, 0), lines = std::min(top + height, job_.height) - y0;
    const int64_t x0 = std::max<int64_t>(left, 0), cells = std::min(left + width, job_.width) - x0;
    const int64_t groups = job_.mask ? job_.mask->groups() : 1;

    thread_local Scratch<uint32_t> scratch;
    uint32_t* const words = scratch.get(groups * height * width);
    std::fill_n(words, groups * height * width, ~0u);
    const PatchWords result{words, width, groups > 1 ? height * width : 0};
    if (lines <= 0 || cells <= 0) return result;

    const bool by_cell = job_.mask && !job_.mask->whole_map();
    const uint32_t* from = nullptr;
    if (by_cell) {
      from = dropped_words(*job_.mask, {patch.row, 1, 0, groups, {0, y0, x0}, {1, lines, cells}});
    } else if (job_.mask) {
      from = dropped_words(job_.mask->flattened(), {patch.row, 1, 0, groups, {0, 0, 0}, {1, 1, 1}});
    }
    for (int64_t g = 0; g < groups; ++g)
      for (int64_t y = 0; y < lines; ++y) {
        uint32_t* const to = words + (g * height + y0 - top + y) * width + x0 - left;
        by_cell ? std::copy_n(from + (g * lines + y) * cells, cells, to) : std::fill_n(to, cells, from ? from[g] : 0u);
      }
    return result;
  }

  void read_patch(const Patch& patch, float* inputs, int64_t step) const {
    const PatchWords bits = patch_words(patch);
    const int64_t channels = job_.in_channels, whole = channels / kLanes * kLanes;
    const float* const image = job_.x + patch.row % job_.in_rows * job_.height * job_.width * channels;
    float* to = inputs + patch.slot * pitch_;
    for (int64_t ty = 0; ty < patch.height; ++ty)
      for (int64_t tx = 0; tx < patch.width; ++tx, to += pitch_) {
        // Padding reads the nearest pixel, and its words zero it.
        const float* pixels[kIn][kIn];
        for (int y = 0; y < kIn; ++y)
          for (int x = 0; x < kIn; ++x) {
            const int64_t iy = std::clamp<int64_t>((patch.y + ty) * kStep - job_.pad_y + y, 0, job_.height - 1);
            const int64_t ix = std::clamp<int64_t>((patch.x + tx) * kStep - job_.pad_x + x, 0, job_.width - 1);
            pixels[y][x] = image + (iy * job_.width + ix) * channels;
          }
        const PatchWords tile{bits.words + (ty * bits.pitch + tx) * kStep, bits.pitch, bits.group_stride};
        if (job_.activation.scale || job_.activation.relu) {
          read_tile<false, true>(pixels, tile, 0, whole, to, step);
        } else {
          read_tile<false, false>(pixels, tile, 0, whole, to, step);
        }
        if (whole < channels) read_tile<true, true>(pixels, tile, whole, channels, to, step);
      }
  }

  template <bool kPartial, bool kActivate>
  SD_INLINE void read_tile(const float* (&pixels)[kIn][kIn], PatchWords bits, int64_t first, int64_t last, float* to,
                           int64_t step) const {
    const Floats floor = splat<Floats>(job_.activation.relu ? 0 : kNoFloor);
    const float *const scales = in_scale_.data(), *const shifts = in_shift_.data();
    const int64_t ahead = kStep * job_.in_channels;
    for (int64_t c = first; c < last; c += kLanes) {
      const Floats scale = load<Floats>(scales + c), shift = load<Floats>(shifts + c);
      const Words lanes = lane_bits<kLanes>(c & 31);
      const uint32_t* const words = bits.words + (c >> 5) * bits.group_stride;
      int64_t at = c;
      transform_tile<kIn, kPoints, Tile::input>(
          [&](int y, int x) SD_LAMBDA {
            Floats v = load_lanes<kPartial>(pixels[y][x] + c, last - c);
            if (x >= kIn - kStep) prefetch(pixels[y][x] + c, ahead);
            if (kActivate) v = at_least(v * scale + shift, floor);
            return zero_where<kLanes>(words[y * bits.pitch + x] & lanes, v);
          },
          [&](int, int, Floats t) SD_LAMBDA { store(to + std::exchange(at, at + step), t); });
    }
  }

  // Where one tile's outputs go.
  struct Target {
    float* out;
    const float* residual;
    int64_t height, width;  // of the part inside the map
    float gain, row_gain;
  };

  void write_patch(const Patch& patch, int64_t slab, const float* products, int64_t step) const {
    const int64_t channels = job_.out_channels, image = job_.out_height * job_.out_width * channels;
    const int64_t first = slab * kSlab, last = std::min(first + kSlab, channels), whole = last / kLanes * kLanes;
    const float* const residual = residual_of(patch.row);
    Target target;
    target.row_gain = job_.row_gains ? job_.row_gains[patch.row] : 1;
    target.gain = target.row_gain * (job_.mask ? float(job_.mask->scale_of(patch.row)) : 1);  // convolution is linear
    const float* from = products + patch.slot * kSlab;
    for (int64_t y = patch.y * kOut; y < (patch.y + patch.height) * kOut; y += kOut)
      for (int64_t x = patch.x * kOut; x < (patch.x + patch.width) * kOut; x += kOut, from += kSlab) {
        const int64_t at = (y * job_.out_width + x) * channels;
        target.out = job_.out + patch.row * image + at;
        target.residual = residual ? residual + at : nullptr;
        target.height = std::min<int64_t>(kOut, job_.out_height - y);
        target.width = std::min<int64_t>(kOut, job_.out_width - x);
        write_tile<false>(from, step, first, whole, target);
        if (whole < last) write_tile<true>(from + whole - first, step, whole, last, target);
      }
  }

  template <bool kPartial>
  SD_INLINE void write_tile(const float* from, int64_t step, int64_t first, int64_t last, const Target target) const {
    const Floats floor = splat<Floats>(job_.relu ? 0 : kNoFloor);
    const int64_t channels = job_.out_channels, line = job_.out_width * channels;
    const float *const scales = out_scale_.data(), *const shifts = out_shift_.data();
    for (int64_t c = first; c < last; c += kLanes, from += kLanes) {
      const Floats scale = load<Floats>(scales + c) * target.gain, shift = load<Floats>(shifts + c) * target.row_gain;
      transform_tile<kPoints, kOut, Tile::output>(
          [&](int y, int x) SD_LAMBDA { return load<Floats>(from + (y * kPoints + x) * step); },
          [&](int y, int x, Floats v) SD_LAMBDA {
            if (kOut > 1 && (y >= target.height || x >= target.width)) return;
            const int64_t at = y * line + x * channels + c;
            v = v * scale + shift;
            prefetch(target.out + at, kOut * channels);
            if (target.residual) prefetch(target.residual + at, kOut * channels);
            if (target.residual) v += load_lanes<kPartial>(target.residual + at, last - c);
            v = at_least(v, floor);
            std::memcpy(target.out + at, &v, kPartial ? (last - c) * sizeof(float) : sizeof v);
          });
    }
  }

  void write_skipped(int64_t row) const {
    const int64_t image = job_.out_height * job_.out_width * job_.out_channels;
    const float* const residual = residual_of(row);
    const float floor = job_.relu ? 0 : kNoFloor;
    float* const out = job_.out + row * image;
    if (!residual) return void(std::memset(out, 0, image * sizeof(float)));
    for (int64_t i = 0; i < image; ++i) store(out + i, at_least(load<float>(residual + i), floor));
  }

  const float* residual_of(int64_t row) const {
    if (!job_.residual) return nullptr;
    return job_.residual + row % job_.residual_rows * job_.out_height * job_.out_width * job_.out_channels;
  }

  const Conv job_;
  const PackedLayout layout_;
  const int64_t tiles_y_, tiles_x_;
  const int64_t pitch_;  // between two tiles' transformed inputs at one point
  const std::vector<float> in_scale_, in_shift_, out_scale_, out_shift_;
  std::vector<int64_t> computed_, skipped_;
};

}  // namespace

SD_EXPORT int sd_conv(const Conv* job, int64_t threads) {
  return guarded([&] {
    return with_algorithm(job->taps, job->stride,
                          [&](auto tile) { return Convolution<decltype(tile)>(*job).run(threads); });
  });
}

}  // namespace structdrop
