// The pointwise kernel: the steps of a fused op without a core, in one pass over channels-last memory.
//
// A thread holds a patch of values in registers and runs the instructions on it in turn. All threads take the same
// branches, and an instruction is decoded once for a whole patch, so one compiled kernel serves every op.
#include "../common/layout.h"
#include "walk.cuh"
#include "words.cuh"

namespace structdrop {

// Numbered as in structdrop_fast/_kernels/gpu/instructions.py.
enum Op : int32_t { kLoad, kMultiply, kAdd, kActivate, kDrop, kDraw, kStore };

// Pixel `cell` of an example has its argument from data[sample * sample_step + example * example_step + ...] on.
struct Instruction {
  void* data;  // if null, the argument is `number`
  int64_t sample_step, example_step, cell_step;
  float number;
  int32_t op, activation, dtype, by_channel;
};

struct Pointwise {
  static constexpr int kMostInstructions = 32;

  int64_t samples, examples, channels, cells, length;
  const Mask* mask;  // the one that kDraw draws, or null
  Instruction code[kMostInstructions];
};

namespace {

struct PointwiseJob {
  Tiling tiling;
  WordSource source;
  Pointwise op;
};

// Calls run(data) with the instruction's tensor in its own type.
template <class Run>
SD_DEVICE void with_data(const Instruction& of, Run run) {
  if (of.dtype == kBFloat16) run(static_cast<__nv_bfloat16*>(of.data));
  else if (of.dtype == kFloat16) run(static_cast<__half*>(of.data));
  else run(static_cast<float*>(of.data));
}

// The values of a thread: `kWidth` channels of a few pixels. Pixels past the tile repeat its last one.
template <int kWidth, int kPixels>
struct Patch {
  float values[kPixels][kWidth];
  int offsets[kPixels];  // from the tile's first pixel
  int pixels;            // in the tile
  int64_t sample, channel;
  Cursor cell;

  // Where pixel p's line of an argument starts.
  SD_DEVICE int64_t line(const Instruction& of, int p) const {
    const int offset = offsets[p] < pixels ? offsets[p] : pixels - 1, laps = cell.laps(offset);
    const int64_t own_cell = cell.at + offset - laps * cell.axis.length;
    return sample * of.sample_step + (cell.lap + laps) * of.example_step + own_cell * of.cell_step;
  }

  template <class Function>
  SD_DEVICE void map(Function function) {
    SD_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      SD_UNROLL
      for (int j = 0; j < kWidth; ++j) values[p][j] = function(values[p][j], p, j);
    }
  }

  // Sets each value to function(value, argument). All the loads start before the first one is used.
  template <class Function>
  SD_DEVICE void combine(const Instruction& with, Function function) {
    if (!with.data) return map([&](float y, int, int) { return function(y, with.number); });
    with_data(with, [&](auto* data) {
      using T = std::remove_pointer_t<decltype(data)>;
      constexpr int kAtOnce = kWidth * sizeof(T) > kVectorBytes ? kWidth / 2 : kWidth, kParts = kWidth / kAtOnce;
      if (!with.by_channel) {
        Vector<T, 1> own[kPixels];
        SD_UNROLL
        for (int p = 0; p < kPixels; ++p) own[p] = Vector<T, 1>::load(data + line(with, p));
        map([&](float y, int p, int) { return function(y, own[p][0]); });
      } else if (with.example_step == 0 && with.cell_step == 0) {
        Vector<T, kAtOnce> all[kParts];
        SD_UNROLL
        for (int i = 0; i < kParts; ++i)
          all[i] = Vector<T, kAtOnce>::load(data + sample * with.sample_step + channel + i * kAtOnce);
        map([&](float y, int, int j) { return function(y, all[j / kAtOnce][j % kAtOnce]); });
      } else {
        Vector<T, kAtOnce> own[kPixels][kParts];
        SD_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          SD_UNROLL
          for (int i = 0; i < kParts; ++i)
            own[p][i] = Vector<T, kAtOnce>::load(data + line(with, p) + channel + i * kAtOnce);
        }
        map([&](float y, int p, int j) { return function(y, own[p][j / kAtOnce][j % kAtOnce]); });
      }
    });
  }

  // Bit j of a pixel's word is the thread's channel j.
  SD_DEVICE void drop(const uint32_t (&bits)[kPixels]) {
    map([&](float y, int p, int j) { return bits[p] & (1u << j) ? 0.0f : y; });
  }

  SD_DEVICE void drop(const Instruction& by) {
    uint32_t bits[kPixels];
    SD_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      const uint32_t word = static_cast<const uint32_t*>(by.data)[line(by, p) + (by.by_channel ? channel / 32 : 0)];
      bits[p] = by.by_channel ? word >> channel % 32 : word ? ~0u : 0u;
    }
    drop(bits);
  }

  SD_DEVICE void store(const Instruction& to) const {
    with_data(to, [&](auto* data) {
      using T = std::remove_pointer_t<decltype(data)>;
      constexpr int kAtOnce = kWidth * sizeof(T) > kVectorBytes ? kWidth / 2 : kWidth;
      SD_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        SD_UNROLL
        for (int first = 0; first < kWidth; first += kAtOnce) {
          float part[kAtOnce];
          SD_UNROLL
          for (int j = 0; j < kAtOnce; ++j) part[j] = values[p][first + j];
          if (offsets[p] < pixels) Vector<T, kAtOnce>::rounded(part).store(data + line(to, p) + channel + first);
        }
      }
    });
  }

  // Comparisons keep NaN, where a minimum or a maximum would not.
  SD_DEVICE void activate(const Instruction& by) {
    if (by.activation == kPrelu) return combine(by, [](float y, float slope) { return y > 0 ? y : y * slope; });
    with_activation(Activation(by.activation),
                    [&](auto function) { map([&](float y, int, int) { return function(y); }); });
  }
};

// The layout only shares the values out among the threads. Each instruction has a dtype of its own.
template <class L>
__global__ void __launch_bounds__(kThreads, 2) pointwise_kernel(const __grid_constant__ PointwiseJob job) {
  __shared__ WindowMemory memory;
  const Tile tile(job.tiling);
  const Window<> window(memory, job.source, job.tiling, tile);
  const Walk<L> walk(job.tiling, tile);
  const Cursor cell(job.tiling.cells, tile.first_pixel());
  Patch<L::kWidth, L::kPixels> patch{{}, {}, tile.pixels, tile.sample, 32 * tile.first_group() + walk.channel(), cell};

  SD_ROLLED
  for (int first = walk.first(); first < tile.pixels; first += walk.step()) {
    SD_UNROLL
    for (int p = 0; p < L::kPixels; ++p) patch.offsets[p] = walk.pixel(first, p);
    SD_ROLLED
    for (int at = 0; at < job.op.length; ++at) {
      const Instruction& next = job.op.code[at];
      switch (next.op) {
        case kLoad: patch.combine(next, [](float, float x) { return x; }); break;
        case kMultiply: patch.combine(next, [](float y, float x) { return y * x; }); break;
        case kAdd: patch.combine(next, [](float y, float x) { return y + x; }); break;
        case kActivate: patch.activate(next); break;
        case kDrop: patch.drop(next); break;
        case kStore: patch.store(next); break;
        case kDraw:
          uint32_t bits[L::kPixels];
          walk.load_bits(window.line(walk.channel() / 32), first, bits);
          patch.drop(bits);
      }
    }
  }
}

template <class L>
cudaError_t launch_pointwise(const Pointwise& op, cudaStream_t stream) {
  const Extents extents{op.samples, op.examples, op.channels, op.cells};
  const Tiling tiling = L::tiling(extents, op.mask ? halo_of(*op.mask) : 0);
  return launch(pointwise_kernel<L>, tiling.blocks(), PointwiseJob{tiling, WordSource::of(op.mask, tiling), op}, stream);
}

}  // namespace

SD_EXPORT int sd_pointwise(const Pointwise* op, cudaStream_t stream) {
  if (op->length > Pointwise::kMostInstructions || (op->mask && is_stored_first(*op->mask)))
    return cudaErrorInvalidConfiguration;
  bool vectors = op->channels % 8 == 0;
  for (int at = 0; at < op->length; ++at) {
    const Instruction& next = op->code[at];
    vectors &= !next.by_channel || next.op == kDrop || uintptr_t(next.data) % kVectorBytes == 0;
  }
  return (vectors ? launch_pointwise<Layout<__half, 8, true>> : launch_pointwise<Layout<double, 1, true>>)(*op, stream);
}

SD_EXPORT const char* sd_layouts() {
  static const std::string text =
      common_layouts() +
      SD_LAYOUT(Instruction, data, sample_step, example_step, cell_step, number, op, activation, dtype, by_channel) +
      SD_LAYOUT(Pointwise, samples, examples, channels, cells, length, mask, code);
  return text.c_str();
}

}  // namespace structdrop
