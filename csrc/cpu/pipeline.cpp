// Runs a pipeline of layers in one call. For each segment it packs the weights, and then takes each group of rows
// through all the layers: a thread to a group, and all threads together on the groups that are left over.
#include <chrono>

#include "kernel.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace structdrop {
namespace {

std::unique_ptr<Kernel> make(const Layer& layer, const Pipeline& pipeline) {
  switch (layer.kind) {
    case Layer::kMap: return make_map(layer, pipeline);
    case Layer::kDirect: return make_direct(layer, pipeline);
    case Layer::kWinograd: case Layer::kSmallWinograd: return make_winograd(layer, pipeline);
    case Layer::kMean: case Layer::kMoments: return make_moments(layer, pipeline);
    case Layer::kAttention: return make_attention(layer, pipeline);
    default: return make_depthwise(layer, pipeline);
  }
}

class SegmentRun {
 public:
  SegmentRun(const Pipeline& pipeline, const Segment& segment, int64_t first)
      : pipeline_(pipeline), segment_(segment), first_(first) {
    for (int64_t at = 0; at < segment.layers; ++at) {
      kernels_.push_back(make(layer(at), pipeline));
      if (at && layer(at - 1).feeds_next) kernels_[at]->feeder = kernels_[at - 1].get();
    }
  }

  int64_t packed_floats() const {
    int64_t floats = 0;
    for (const auto& kernel : kernels_) floats += round_up(kernel->packed_floats(), 16);
    return floats;
  }

  bool tame() const {
    return std::all_of(kernels_.begin(), kernels_.end(), [](const auto& kernel) { return kernel->tame(); });
  }

  Status pack(float* packed, int64_t threads) {
    thread_local Scratch<float> scratch;
    std::vector<std::pair<int64_t, int64_t>> pieces;
    const bool done = packed && *pipeline_.is_packed;
    if (!packed) packed = scratch.get(packed_floats());
    for (int64_t at = 0; at < segment_.layers; ++at) {
      kernels_[at]->give(std::exchange(packed, packed + round_up(kernels_[at]->packed_floats(), 16)));
      for (int64_t piece = 0; piece < kernels_[at]->pack_pieces() && !done; ++piece) pieces.push_back({at, piece});
    }
    return parallel_for(int64_t(pieces.size()), threads, [&](int64_t item) {
      const auto [at, piece] = pieces[item];
      timed(at, 1.0 / double(threads), [&, at = at, piece = piece] { kernels_[at]->pack(piece); });
    });
  }

  Status run(int64_t threads) {
    const int64_t rows = layer(0).rows, size = segment_.group_rows, groups = rows / size / threads * threads;
    const Status status = parallel_for(groups, threads, [&](int64_t item) {
      int64_t thread = 0;
#ifdef _OPENMP
      if (threads > 1) thread = omp_get_thread_num();
#endif
      run_group({item * size, size, pipeline_.group_arenas + thread * size * segment_.arena_floats}, 1,
                1.0 / double(threads));
    });
    if (status == kOk && groups * size < rows)
      run_group({groups * size, rows - groups * size, pipeline_.group_arenas}, threads, 1);
    return status;
  }

 private:
  const Layer& layer(int64_t at) const { return pipeline_.layers[first_ + at]; }

  void run_group(const Group& group, int64_t threads, double share) {
    for (int64_t at = 0; at < segment_.layers; ++at) {
      if (layer(at).feeds_next) continue;
      timed(at, share, [&] {
        const int64_t pieces = kernels_[at]->run(group, threads);
        if (pieces < 0) throw std::bad_alloc();
        if (pipeline_.pieces)
          __atomic_store_n(pipeline_.pieces + first_ + at, share < 1 ? layer(at).rows / group.count : pieces,
                           __ATOMIC_RELAXED);
      });
    }
  }

  template <class Work>
  void timed(int64_t at, double share, Work work) {
    if (!pipeline_.seconds) return work();
    const auto start = std::chrono::steady_clock::now();
    work();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() * share;
#pragma omp atomic
    pipeline_.seconds[first_ + at] += seconds;
  }

  const Pipeline& pipeline_;
  const Segment& segment_;
  const int64_t first_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
};

}  // namespace

// `group_arenas` has room for min(rows, most_threads * group_rows) rows of any segment.
SD_EXPORT int sd_pipeline(const Pipeline* pipeline, int64_t threads) {
  threads = std::min(threads, pipeline->most_threads);
  return guarded([&] {
    Status status = kOk;
    float* packed = pipeline->packed;
    bool tame = true;
    for (int64_t at = 0, first = 0; at < pipeline->segment_count && status == kOk;
         first += pipeline->segments[at++].layers) {
      SegmentRun segment(*pipeline, pipeline->segments[at], first);
      if ((status = segment.pack(packed, threads)) == kOk) status = segment.run(threads);
      if (packed) packed += segment.packed_floats(), tame &= segment.tame();
    }
    if (packed) *pipeline->is_packed = tame && status == kOk;
    return status;
  });
}

SD_EXPORT int sd_packed_floats(const Pipeline* pipeline, int64_t* floats, int64_t) {
  return guarded([&] {
    for (int64_t at = 0, first = 0; at < pipeline->segment_count; first += pipeline->segments[at++].layers)
      *floats += SegmentRun(*pipeline, pipeline->segments[at], first).packed_floats();
    return kOk;
  });
}

}  // namespace structdrop
