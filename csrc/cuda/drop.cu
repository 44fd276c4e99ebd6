// The mask kernel: the mask and the fan-out to samples in one pass over memory.
//
// A block first draws its tile's words and then streams its values. Several blocks share a multiprocessor, so one's
// Philox rounds run while the others wait for memory.
#include "walk.cuh"
#include "words.cuh"

namespace structdrop {
namespace {

struct DropJob {
  Tiling tiling;
  WordSource source;
  Gains gains;
  const void* x;
  void* out;
  int64_t x_stride, out_stride;  // from one sample to the next
};

template <class L>
__global__ void __launch_bounds__(kThreads, 3) drop_kernel(const __grid_constant__ DropJob job) {
  using Real = typename L::Real;
  __shared__ WindowMemory memory;
  const Tile tile(job.tiling);
  const Window<> window(memory, job.source, job.tiling, tile);

  const Walk<L> walk(job.tiling, tile);
  const Real gain = Real(job.gains[tile.sample]);
  const uint32_t* const line = window.line(walk.channel() / 32);
  const auto* const x = static_cast<const typename L::Value*>(job.x) + tile.sample * job.x_stride;
  auto* const out = static_cast<typename L::Value*>(job.out) + tile.sample * job.out_stride;

  SD_ROLLED
  for (int patch = walk.first(); patch < tile.pixels; patch += walk.step()) {
    typename L::Values vectors[L::kVectors];
    uint32_t bits[L::kPixels];
    walk.load(x, patch, vectors);
    walk.load_bits(line, patch, bits);
    SD_UNROLL
    for (int v = 0; v < L::kVectors; ++v) {
      Real values[L::kWidth];
      SD_UNROLL
      for (int j = 0; j < L::kWidth; ++j) values[j] = L::dropped(bits, v, j) ? Real(0) : times(vectors[v][j], gain);
      vectors[v] = L::Values::rounded(values);
    }
    walk.store(out, patch, vectors);
  }
}

}  // namespace

// `scratch` has sd_scratch_words(job->mask) words.
SD_EXPORT int sd_drop(const Drop* job, uint32_t* scratch, cudaStream_t stream) {
  const Mask* const mask = job->mask;
  StoredWords stored{};
  if (is_stored_first(*mask))
    if (const cudaError_t status = store_words(*mask, scratch, stream, stored)) return status;

  return with_layout(*job, [&](auto layout) {
    using L = decltype(layout);
    const Tiling tiling = L::tiling(extents_of(*job), stored.words ? 0 : halo_of(*mask));
    const int64_t stride = tiling.pixels * tiling.channels, x_stride = job->in_rows == job->rows ? stride : 0;
    const WordSource source = WordSource::of(mask, tiling, stored);
    const DropJob work{tiling, source, Gains::of(mask), job->x, job->out, x_stride, stride};
    return launch(drop_kernel<L>, tiling.blocks(), work, stream);
  });
}

}  // namespace structdrop
