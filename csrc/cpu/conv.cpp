// The fused convolution and its input gradient, which is a convolution too.
//
// A thread takes a block of tiles. It reads their inputs into the input transform, multiplies at each point, and writes
// the output transform through the epilogue. Scratch memory holds one block.
#include <numeric>

#include "kept.h"
#include "patches.h"
#include "weights.h"

namespace structdrop {
namespace {

constexpr int64_t kMostSharedWeights = 1 << 20;  // floats; larger packed weights would not stay in the cache

thread_local Scratch<float> slab_scratch;

// An output that will have left the cache before it is read is best written past it. That takes whole lines.
bool suits_streaming(const Maps& out) {
  const bool lines = out.channels % 16 == 0 && reinterpret_cast<uintptr_t>(out.data) % 64 == 0;
  return lines && out.rows * out.height * out.width * out.channels >= 2 << 20;
}

// `out_mask` drops outputs, and scales the rest.
template <class Tile>
class Convolution {
  static constexpr int kOut = Tile::kOut, kPoints = Tile::kPoints, kAllPoints = kPoints * kPoints;
  static constexpr int kAhead = 8;  // pixels between an output and the one that is prefetched

 public:
  Convolution(const Conv& job, const Mask* out_mask)
      : job_(job),
        out_mask_(out_mask),
        tiling_(job.y, kOut),
        reader_(job.x, job.pad_y, job.pad_x, job.prologue, job.mask),
        packer_(job.weights, job.x.channels, job.y.channels),
        in_pitch_(odd_lines(job.x.channels)),
        out_pitch_(packer_.columns(0)),
        scale_(padded(job.scale, job.y.channels, 1)),
        shift_(padded(job.shift, job.y.channels, 0)) {
    for (int64_t row = 0; row < job.y.rows; ++row)
      (job.row_gains && job.row_gains[row] == 0 ? skipped_ : tiling_.rows).push_back(row);
  }

  Status run(int64_t threads) const {
    const int64_t blocks = ceil_div(steps(), most_steps());
    const bool few = blocks && blocks < 2 * threads && threads > 1 && packer_.slabs() > 1;
    const Status status = few ? run_by_slab(blocks, threads) : run_by_block(blocks, threads);
    if (status != kOk) return status;
    return parallel_for(int64_t(skipped_.size()), threads, [&](int64_t item) { write_skipped(skipped_[item]); });
  }

 private:
  // Blocks are cut at whole micro-kernel calls.
  int64_t steps() const { return ceil_div(tiling_.tiles(), kKernelRows); }
  int64_t edge(int64_t block, int64_t blocks) const {
    return std::min(tiling_.tiles(), edge_of(block, blocks, steps()) * kKernelRows);
  }

  bool small_weights() const { return packer_.slabs() * packer_.slab_size() <= kMostSharedWeights; }

  // Each block goes through all the weights. Small weights stay in cache, and then so should the block; large ones are
  // packed again, which takes a large block to pay for.
  int64_t most_steps() const {
    const int64_t step_size = kKernelRows * kAllPoints * (in_pitch_ + out_pitch_);
    if (!small_weights()) return std::clamp<int64_t>((3 << 20) / step_size, 4, kPoints == 1 ? 64 : 32);
    const int64_t size = std::max<int64_t>(packer_.slabs() * packer_.slab_size() / 2, 64 << 10);
    return std::clamp<int64_t>(size / step_size, 3, 20);
  }

  // A thread does all of a block.
  Status run_by_block(int64_t blocks, int64_t threads) const {
    blocks = std::min(steps(), round_up(blocks, threads));
    float* packed = nullptr;
    if (blocks > threads && small_weights()) {
      packed = shared_scratch.get(packer_.slabs() * packer_.slab_size());
      const Status status = parallel_for(ceil_div(job_.y.channels, kPanel), threads, [&](int64_t panel) {
        const int64_t slab = panel * kPanel / kSlab;
        packer_.pack_panel(slab, panel * kPanel % kSlab, packed + slab * packer_.slab_size());
      });
      if (status != kOk) return status;
    }
    return parallel_for(blocks, threads, [&](int64_t block) {
      const int64_t first = edge(block, blocks), last = edge(block + 1, blocks);
      const int64_t step = odd_lines((last - first) * in_pitch_);
      const Transformed inputs{block_scratch.get(kAllPoints * step), step, in_pitch_};
      read(first, last, inputs);
      run_slabs(first, last, inputs, 0, packer_.slabs(), packed);
    });
  }

  // Too few blocks to keep the threads evenly busy: they read all tiles together, and then take a slab of a block each.
  Status run_by_slab(int64_t blocks, int64_t threads) const {
    const int64_t slabs = packer_.slabs(), step = odd_lines(tiling_.tiles() * in_pitch_);
    const Transformed inputs{shared_scratch.get(kAllPoints * step), step, in_pitch_};
    const auto from = [&](int64_t tile) { return Transformed{inputs.at(tile, 0), step, in_pitch_}; };
    const int64_t pieces = std::min(steps(), 4 * threads);
    const Status status = parallel_for(pieces, threads, [&](int64_t piece) {
      read(edge(piece, pieces), edge(piece + 1, pieces), from(edge(piece, pieces)));
    });
    if (status != kOk) return status;
    blocks = std::min(steps(), round_up(blocks, threads / std::gcd(threads, slabs)));
    return parallel_for(blocks * slabs, threads, [&](int64_t item) {
      const int64_t first = edge(item / slabs, blocks), last = edge(item / slabs + 1, blocks);
      run_slabs(first, last, from(first), item % slabs, item % slabs + 1, nullptr);
    });
  }

  void read(int64_t first, int64_t last, const Transformed& inputs) const {
    tiling_.each_patch(first, last, [&](const Patch& patch) {
      if (is_curve(job_.prologue.activation)) return reader_.template read<true>(patch, 0, job_.x.channels, inputs);
      reader_.read(patch, 0, job_.x.channels, inputs);
    });
  }

  // Without `packed` weights, it packs each panel just before its use.
  void run_slabs(int64_t first, int64_t last, const Transformed& inputs, int64_t first_slab, int64_t last_slab,
                 const float* packed) const {
    const int64_t tiles = last - first, step = odd_lines(tiles * out_pitch_);
    float* const products = slab_scratch.get(kAllPoints * step + (packed ? 0 : packer_.room()));
    const Kept* const kept = kept_channels(job_.mask, tiling_, first, last);
    for (int64_t slab = first_slab; slab < last_slab; ++slab) {
      const auto multiply_at = [&](int64_t point, const float* panels, int64_t column, int64_t columns) {
        multiply({inputs.data + point * inputs.point_step, in_pitch_}, tiles, panels, packer_.depth(), columns, kept,
                 {products + point * step + column, out_pitch_});
      };
      if (packed) {
        const float* const weights = packed + slab * packer_.slab_size();
        for (int64_t point = 0; point < kAllPoints; ++point)
          multiply_at(point, weights + point * packer_.point_step(slab), 0, packer_.columns(slab));
      } else {
        for (int64_t column = 0; column < packer_.columns(slab); column += kPanel)
          packer_.each_point(slab, column, products + kAllPoints * step, [&](int64_t point, const float* panel) {
            multiply_at(point, panel, column, packer_.panel_width(slab, column));
          });
      }
      tiling_.each_patch(first, last, [&](const Patch& patch) {
        write_patch(patch, slab, products, step);
        if (is_curve(job_.activation)) curve_patch(patch, slab);
      });
    }
    end_streaming();
  }

  // Where one tile's outputs go.
  struct Target {
    float* out;
    const float* residual;
    int64_t height, width;  // of the part inside the map
    float gain, row_gain;
    CellWords bits;  // of `out_mask`
  };

  __attribute__((noinline)) void write_patch(const Patch& patch, int64_t slab, const float* products,
                                             int64_t step) const {
    const Maps& out = job_.y;
    const int64_t first = slab * kSlab, last = std::min(first + kSlab, out.channels), whole = last / kLanes * kLanes;
    const int64_t top = patch.y * kOut, left = patch.x * kOut, height = patch.height * kOut, width = patch.width * kOut;
    float* const image = out.row(patch.row);
    const float* const residual = job_.residual.data ? job_.residual.row(patch.row) : nullptr;
    const Mask* const mask = out_mask_ ? out_mask_ : job_.mask;  // convolution is linear, so either's scale comes last
    CellWords bits{};
    if (out_mask_) bits = cell_words(out_mask_, out, patch.row, top, left, height, width, first, last);
    Target target{};
    target.row_gain = job_.row_gains ? job_.row_gains[patch.row] : 1;
    target.gain = target.row_gain * (mask ? float(mask->scale_of(patch.row)) : 1);
    const float* from = products + patch.slot * out_pitch_;
    for (int64_t y = 0; y < height; y += kOut)
      for (int64_t x = 0; x < width; x += kOut, from += out_pitch_) {
        const int64_t at = ((top + y) * out.width + left + x) * out.channels;
        target.out = image + at;
        target.residual = residual ? residual + at : nullptr;
        target.height = std::min<int64_t>(kOut, out.height - top - y);
        target.width = std::min<int64_t>(kOut, out.width - left - x);
        if (out_mask_) target.bits = bits.from(y, x);
        if (target.width < kOut || out_mask_) {
          write_tile<false, true>(from, step, first, whole, target);
        } else {
          write_tile<false, false>(from, step, first, whole, target);
        }
        if (whole < last) write_tile<true, true>(from + whole - first, step, whole, last, target);
      }
  }

  // The transform goes down the columns of the products, and then along each line, through the epilogue.
  // Unless kChecked, the tile has its full width and is not masked.
  template <bool kPartial, bool kChecked>
  SD_INLINE void write_tile(const float* from, int64_t step, int64_t first, int64_t last, const Target target) const {
    alignas(64) float half[kOut][kPoints][kSlab];
    for (int x = 0; x < kPoints && kPoints > 1; ++x)
      for (int64_t c = 0; c < last - first; c += kLanes) {
        Floats m[kPoints], v[kOut];
        SD_UNROLL
        for (int y = 0; y < kPoints; ++y) m[y] = load<Floats>(from + (y * kPoints + x) * step + c);
        Tile::output(m, v);
        SD_UNROLL
        for (int y = 0; y < kOut; ++y) store(&half[y][x][c], v[y]);
      }
    const Floats floor = splat<Floats>(floor_of(job_.activation));
    const int64_t channels = job_.y.channels, line = job_.y.width * channels;
    const float *const scales = scale_.data(), *const shifts = shift_.data();
    for (int64_t y = 0; y < target.height; ++y) {
      float* const out = target.out + y * line;
      const float* const residual = target.residual ? target.residual + y * line : nullptr;
      for (int64_t c = first; c < last; c += kLanes) {
        Floats m[kPoints], v[kOut];
        SD_UNROLL
        for (int x = 0; x < kPoints; ++x)  // one point has no first half, and only its first line is not zero
          m[x] = kPoints > 1 ? load<Floats>(&half[y][x][c - first]) : y ? Floats{} : load<Floats>(from + c - first);
        Tile::output(m, v);
        const Floats scale = load<Floats>(scales + c) * target.gain, shift = load<Floats>(shifts + c) * target.row_gain;
        SD_UNROLL
        for (int x = 0; x < kOut; ++x) {
          if (kChecked && x >= target.width) break;
          const int64_t at = x * channels + c;
          Floats value = v[x] * scale + shift;
          if (kChecked && target.bits.words) {
            const uint32_t word = target.bits.of_channel(c % kSlab)[y * target.bits.pitch + x];
            value = zero_where<kLanes>(word & lane_bits<kLanes>(c & 31), value);
          }
          if (residual) {
            prefetch(residual + at, kAhead * channels);
            value += load_lanes<kPartial>(residual + at, last - c);
          }
          value = at_least(value, floor);
          if (!kPartial && streams_) {
            stream(out + at, value);
          } else {
            prefetch(out + at, kAhead * channels);
            std::memcpy(out + at, &value, kPartial ? (last - c) * sizeof(float) : sizeof value);
          }
        }
      }
    }
  }

  // A curve comes after the rest of the epilogue, as a pass over the patch that was just written.
  __attribute__((noinline)) void curve_patch(const Patch& patch, int64_t slab) const {
    const Maps& out = job_.y;
    const int64_t first = slab * kSlab, count = std::min<int64_t>(kSlab, out.channels - first);
    const int64_t left = patch.x * kOut, width = std::min(patch.width * kOut, out.width - left);
    const int64_t runs = count == out.channels ? 1 : width;  // whole pixels follow each other in memory
    for (int64_t y = patch.y * kOut; y < std::min((patch.y + patch.height) * kOut, out.height); ++y) {
      float* const line = out.row(patch.row) + (y * out.width + left) * out.channels + first;
      for (int64_t run = 0; run < runs; ++run)
        apply_curve(job_.activation, line + run * out.channels, count * (width / runs));
    }
  }

  void write_skipped(int64_t row) const {
    const int64_t size = job_.y.height * job_.y.width * job_.y.channels;
    float* const out = job_.y.row(row);
    if (!job_.residual.data) return void(std::memset(out, 0, size * sizeof(float)));
    const float* const residual = job_.residual.row(row);
    const float floor = floor_of(job_.activation);
    for (int64_t i = 0; i < size; ++i) store(out + i, at_least(load<float>(residual + i), floor));
    if (is_curve(job_.activation)) apply_curve(job_.activation, out, size);
  }

  const Conv job_;
  const Mask* const out_mask_;
  Tiling tiling_;
  const TileReader<Tile> reader_;
  const WeightPacker<Tile> packer_;
  const int64_t in_pitch_, out_pitch_;  // between two tiles at one point
  const std::vector<float> scale_, shift_;
  std::vector<int64_t> skipped_;
  const bool streams_ = suits_streaming(job_.y) && !is_curve(job_.activation);
};

template <class Tile>
Status convolve(Tile, const Conv& job, const Mask* out_mask, int64_t threads) {
  return Convolution<Tile>(job, out_mask).run(threads);
}

Status convolve_by_shape(const Conv& job, const Mask* out_mask, int64_t threads) {
  if (job.taps == 3 && job.stride == 1 && Winograd3Small::suits(job.y.height, job.y.width))
    return convolve(Winograd3Small{}, job, out_mask, threads);
  return with_algorithm(job.taps, job.stride, [&](auto tile) { return convolve(tile, job, out_mask, threads); });
}

}  // namespace

SD_EXPORT int sd_conv(const Conv* job, int64_t threads) {
  return guarded([&] { return convolve_by_shape(*job, nullptr, threads); });
}

// At stride 2 the padding must be taps / 2.
SD_EXPORT int sd_conv_input_gradient(const Conv* forward, int64_t threads) {
  const Weights& w = forward->weights;
  const int64_t last_tap = forward->taps - 1;
  Conv job{};
  job.x = forward->y, job.y = forward->x, job.taps = forward->taps, job.stride = 1;
  job.weights = {w.data + last_tap * (w.y_step + w.x_step), w.in_step, w.out_step, -w.y_step, -w.x_step};
  return guarded([&] {
    if (forward->stride == 2 && job.taps == 3)
      return convolve(Winograd3Stride2Transposed{}, job, forward->mask, threads);
    if (forward->stride == 2) return convolve(PointwiseStride2Transposed{}, job, forward->mask, threads);
    job.pad_y = last_tap - forward->pad_y, job.pad_x = last_tap - forward->pad_x;
    return convolve_by_shape(job, forward->mask, threads);
  });
}

}  // namespace structdrop
