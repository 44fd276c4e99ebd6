// The gradients of the mask kernel. With g the sum, over the samples that a value went to, of
//
//   dropped || (relu && x * scale + shift <= 0) ? 0 : gradient * gain
//
// the gradient to x is g * scale, to scale the sum of g * x by channel, and to shift the sum of g. Each tile writes its
// own part of the two sums, so the result does not depend on the order in which blocks run.
#include "walk.cuh"
#include "words.cuh"

namespace structdrop {
namespace {

struct BackwardJob {
  Tiling tiling;  // of x
  StoredWords stored;
  Gains gains;
  Activation activation;
  const void *x, *gradient;
  void *to_x, *sums;
  int64_t fan_out;  // how many samples each value of x went to
};

// Writes each of the tile's channels' sum over the threads that have it.
template <class L, class Real = typename L::Real>
SD_DEVICE void write_sums(const Real (&sums)[L::kChannels], const Tile& tile, const Walk<L>& walk, Real* to) {
  __shared__ Real parts[L::kChannels][kThreads + 1];  // the odd pitch spreads a thread's channels over the banks
  SD_UNROLL
  for (int c = 0; c < L::kChannels; ++c) parts[c][threadIdx.x] = sums[c];
  __syncthreads();
  SD_ROLLED
  for (int channel = threadIdx.x; channel < tile.channels; channel += kThreads) {
    Real total = 0;
    SD_ROLLED
    for (int row = 0; row < walk.rows(); ++row)
      total += parts[channel % L::kChannels][walk.thread_at(channel / L::kChannels, row)];
    to[32 * tile.first_group() + channel] = total;
  }
  __syncthreads();
}

template <class L>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(const __grid_constant__ BackwardJob job) {
  using Real = typename L::Real;
  using Value = typename L::Value;
  const Tile tile(job.tiling);
  const Walk<L> walk(job.tiling, tile);
  const Affine<L> affine(job.activation, tile, walk);
  const int64_t stride = job.tiling.pixels * job.tiling.channels, group = tile.first_group() + walk.channel() / 32;
  const Value* const x = static_cast<const Value*>(job.x) + tile.sample * stride;
  Value* const to_x = static_cast<Value*>(job.to_x) + tile.sample * stride;
  const bool relu = job.activation.relu, reads_x = relu || job.activation.scale;

  Real to_scale[L::kChannels] = {}, to_shift[L::kChannels] = {};
  SD_ROLLED
  for (int patch = walk.first(); patch < tile.pixels; patch += walk.step()) {
    Real totals[L::kVectors][L::kWidth] = {};
    SD_ROLLED
    for (int64_t sample = tile.sample; sample < tile.sample + job.fan_out; ++sample) {
      typename L::Values gradients[L::kVectors];
      uint32_t bits[L::kPixels] = {};
      walk.load(static_cast<const Value*>(job.gradient) + sample * stride, patch, gradients);
      if (job.stored.words) walk.load_bits(job.stored.line(sample, group) + tile.first_pixel(), patch, bits);
      const Real gain = Real(job.gains[sample]);
      SD_UNROLL
      for (int v = 0; v < L::kVectors; ++v) {
        SD_UNROLL
        for (int j = 0; j < L::kWidth; ++j)
          if (!L::dropped(bits, v, j)) totals[v][j] += gradients[v][j] * gain;
      }
    }

    typename L::Values vectors[L::kVectors] = {};
    if (reads_x) walk.load(x, patch, vectors);
    SD_UNROLL
    for (int v = 0; v < L::kVectors; ++v) {
      if (!walk.has(patch, v)) continue;
      SD_UNROLL
      for (int j = 0; j < L::kWidth; ++j) {
        const int c = L::channel(v, j);
        const Real input = vectors[v][j], g = relu && affine(input, c) <= 0 ? Real(0) : totals[v][j];
        to_scale[c] += g * input;
        to_shift[c] += g;
        totals[v][j] = g * affine.scale[c];
      }
      vectors[v] = L::Values::rounded(totals[v]);
    }
    walk.store(to_x, patch, vectors);
  }

  if (job.activation.scale) {
    const int64_t part = int64_t{tile.span_number} * job.tiling.samples + tile.sample;
    Real* const sums = static_cast<Real*>(job.sums) + part * 2 * job.tiling.channels;
    write_sums(to_scale, tile, walk, sums);
    write_sums(to_shift, tile, walk, sums + job.tiling.channels);
  }
}

template <class L>
Tiling tiling_of_input(const Drop& job) {
  Extents extents = extents_of(job);
  if (job.in_rows != job.rows) extents.samples = 1;
  return L::tiling(extents, 0);
}

}  // namespace

// In these functions `job` describes the forward pass, except that `job->out` holds the gradient to its result.

SD_EXPORT int64_t sd_backward_scratch_words(const Mask* mask) { return words_to_store(*mask); }

SD_EXPORT int64_t sd_backward_parts(const Drop* job, const void* to_x) {
  const Tiling tiling = with_layout(*job, to_x, [&](auto layout) { return tiling_of_input<decltype(layout)>(*job); });
  return tiling.spans * tiling.samples;
}

// With BatchNorm, `sums` receives (sd_backward_parts, 2, channels): parts of the gradients to scale and to shift.
SD_EXPORT int sd_drop_backward(const Drop* job, void* to_x, void* sums, uint32_t* scratch, cudaStream_t stream) {
  StoredWords stored{};
  if (job->mask)
    if (const cudaError_t status = store_words(*job->mask, scratch, stream, stored)) return status;

  return with_layout(*job, to_x, [&](auto layout) {
    using L = decltype(layout);
    const Tiling tiling = tiling_of_input<L>(*job);
    const Gains gains = Gains::of(job->mask);
    const int64_t fan_out = job->rows / job->in_rows;
    const BackwardJob work{tiling, stored, gains, job->activation, job->x, job->out, to_x, sums, fan_out};
    return launch(backward_kernel<L>, tiling.blocks(), work, stream);
  });
}

}  // namespace structdrop
