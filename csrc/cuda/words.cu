// Kernels that store a mask's words, and that count its dropped cells.
#include "words.cuh"

#include <utility>

namespace structdrop {
namespace {

struct StoreJob {
  Tiling tiling;
  WordSource source;
  uint32_t* words;
  int64_t groups, pitch;
};

template <class Draw>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ StoreJob job) {
  __shared__ WindowMemory memory;
  const Tile tile(job.tiling);
  const Window<Draw> window(memory, job.source, job.tiling, tile);
  const int padded = int(round_up(tile.pixels, kSpanStep));
  uint32_t* const first = job.words + (tile.sample * job.groups + tile.first_group()) * job.pitch + tile.first_pixel();
  for (int i = threadIdx.x; i < tile.groups() * padded; i += kThreads)
    first[i / padded * job.pitch + i % padded] = window.line(i / padded)[i % padded];
}

struct SpreadJob {
  Pass<int64_t> pass;
  const uint32_t* from;
  uint32_t* to;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads) spread_kernel(const __grid_constant__ SpreadJob job) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (at < job.count) job.to[at] = job.pass(job.from, at);
}

struct CountJob {
  Tiling tiling;
  WordSource source;
  unsigned long long* counts;
};

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ CountJob job) {
  __shared__ WindowMemory memory;
  __shared__ unsigned total;
  if (threadIdx.x == 0) total = 0;  // the window's barrier comes before the first sum
  const Tile tile(job.tiling);
  const Window<> window(memory, job.source, job.tiling, tile);
  unsigned count = 0;
  for (int group = 0; group < tile.groups(); ++group) {
    const uint32_t bits = job.source.mask.bits_of(tile.first_group() + group);
    for (int i = threadIdx.x; i < tile.pixels; i += kThreads) count += __popc(window.line(group)[i] & bits);
  }
  atomicAdd(&total, count);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(job.counts + tile.sample, static_cast<unsigned long long>(total));
}

// A kernel that `spreads` boxes needs their halo.
Tiling tiling_of(const Mask& mask, bool spreads) {
  const Extents extents{mask.samples, mask.examples, mask.drawn_channels(), mask.cells()};
  return Tiling::of(extents, spreads ? halo_of(mask) : 0, 1, 64);
}

int64_t pitch_of(const Mask& mask) { return round_up(mask.examples * mask.cells(), kSpanStep); }

int64_t words_of(const Mask& mask) { return mask.samples * mask.groups() * pitch_of(mask); }

}  // namespace

cudaError_t store_words(const Mask& mask, uint32_t* scratch, cudaStream_t stream, StoredWords& stored) {
  const Tiling tiling = tiling_of(mask, fits_window(mask));
  const StoreJob job{tiling, WordSource::of(&mask, tiling), scratch, mask.groups(), pitch_of(mask)};
  const auto kernel = mask.strata ? store_kernel<StratifiedDrawer> : store_kernel<Drawer>;
  cudaError_t status = launch(kernel, tiling.blocks(), job, stream);
  uint32_t* words = scratch;
  if (!fits_window(mask)) {  // so far the words are the fired origins
    const int64_t count = words_of(mask);
    uint32_t* spare = scratch + count;
    each_pass<int64_t>(mask, [&](const Pass<int64_t>& pass) {
      if (status != cudaSuccess) return;
      status = launch(spread_kernel, ceil_div(count, kThreads), SpreadJob{pass, words, spare, count}, stream);
      std::swap(words, spare);
    });
  }
  stored = {words, job.groups, job.pitch};
  return status;
}

// The words of scratch memory that `sd_drop` and `sd_count_dropped` need.
SD_EXPORT int64_t sd_scratch_words(const Mask* mask) {
  return is_stored_first(*mask) ? words_of(*mask) * (fits_window(*mask) ? 1 : 2) : 0;
}

// Adds each sample's dropped cells to `counts`.
SD_EXPORT int sd_count_dropped(const Mask* mask, unsigned long long* counts, uint32_t* scratch, cudaStream_t stream) {
  StoredWords stored{};
  if (is_stored_first(*mask))
    if (const cudaError_t status = store_words(*mask, scratch, stream, stored)) return status;
  const Tiling tiling = tiling_of(*mask, !stored.words);
  return launch(count_kernel, tiling.blocks(), CountJob{tiling, WordSource::of(mask, tiling, stored), counts}, stream);
}

}  // namespace structdrop
