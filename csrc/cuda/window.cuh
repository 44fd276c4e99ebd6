// A block makes its tile's mask words in shared memory. Each word is drawn by one thread.
#pragma once

#include "../common/strata.h"
#include "tiles.cuh"

namespace structdrop {

// Words of dropped cells in global memory, as (samples, drawn groups, pitch). The words past the last pixel are 0.
struct StoredWords {
  const uint32_t* words;  // or null
  int64_t groups, pitch;

  SD_DEVICE const uint32_t* line(int64_t sample, int64_t group) const {
    return words + (sample * groups + (groups == 1 ? 0 : group)) * pitch;
  }
};

// How many pixels lie from a box's origin to its last cell. A box that is the whole map is never spread.
inline int64_t halo_of(const Mask& mask) {
  if (mask.whole_map()) return 0;
  return ((mask.block[0] - 1) * mask.size[1] + mask.block[1] - 1) * mask.size[2] + mask.block[2] - 1;
}

// A pass of spreading: each word takes in three earlier ones, so that its reach along one axis grows up to four times.
// Origins lie only where their box fits, so no pass carries a bit over the edge of a line, a plane or an example.
template <class Index>
struct Pass {
  Index back[3];

  SD_DEVICE uint32_t operator()(const uint32_t* words, Index at) const {
    uint32_t word = words[at];
    SD_UNROLL
    for (int i = 0; i < 3; ++i) word |= at >= back[i] ? words[at - back[i]] : 0;
    return word;
  }
};

// Calls run(pass) for the passes that turn fired origins into dropped cells.
template <class Index, class Run>
void each_pass(const Mask& mask, Run run) {
  int64_t stride = 1;
  for (int axis = 2; axis >= 0; stride *= mask.size[axis--]) {
    for (int64_t reach = 1; reach < mask.block[axis]; reach *= 4) {
      Pass<Index> pass;
      for (int i = 0; i < 3; ++i) pass.back[i] = Index(lesser((i + 1) * reach, mask.block[axis] - reach) * stride);
      run(pass);
    }
  }
}

// Where a kernel's words come from.
struct WordSource {
  enum Kind : int { kNoMask, kStored, kMaps, kCells, kOrigins };

  Kind kind;
  Mask mask;  // flattened
  StoredWords stored;
  Axis axes[3];
  Axis window;  // a tile's lead and span
  int pass_count;
  Pass<int> passes[8];  // a box within the longest halo has at most 4^5 + 1 cells, and each axis may add a pass

  // Without a lead in `tiling`, boxes are not spread: the words are the fired origins.
  static WordSource of(const Mask* mask, const Tiling& tiling, const StoredWords& stored = {}) {
    WordSource source{kNoMask, {}, stored, {}, Axis::of(tiling.lead + tiling.span), 0, {}};
    if (!mask) return source;
    source.kind = stored.words ? kStored : mask->single_cells() ? kCells : mask->whole_map() ? kMaps : kOrigins;
    source.mask = mask->flattened();
    for (int axis = 0; axis < 3; ++axis) source.axes[axis] = Axis::of(source.mask.size[axis]);
    if (tiling.lead) each_pass<int>(*mask, [&](const Pass<int>& pass) { source.passes[source.pass_count++] = pass; });
    return source;
  }
};

// With the halves asked for apart, a product is one instruction; written in 64 bits it is two.
struct DeviceLane : OneLane {
  static SD_INLINE void multiply(Word a, uint32_t b, Word& high, Word& low) {
#ifdef __CUDA_ARCH__
    high = __umulhi(a, b), low = a * b;
#else
    OneLane::multiply(a, b, high, low);
#endif
  }
};

// The words of one sample.
class Drawer {
 public:
  SD_DEVICE Drawer(const Mask& mask, int64_t sample)
      : mask_(mask),
        stream_(mask.stream()),
        sample_((mask.sample(0) + uint32_t(sample)) & ((1u << kSampleBits) - 1)),
        first_example_(mask.shared ? 0 : uint32_t(mask.state[2])),
        example_step_(!mask.shared),
        coupled_(mask.coupled) {}

  SD_DEVICE uint32_t operator()(int64_t example, uint32_t position) const {
    return for_channels(fired_word<DeviceLane>(stream_, position, number_of(example), sample_));
  }

 protected:
  SD_DEVICE uint32_t number_of(int64_t example) const { return first_example_ + example_step_ * mask_.offset(example); }
  // Coupled channels all get channel 0's bit.
  SD_DEVICE uint32_t for_channels(uint32_t fired) const { return coupled_ ? 0u - fired : fired; }

  const Mask& mask_;
  Stream stream_;
  uint32_t sample_, first_example_, example_step_;
  bool coupled_;
};

class StratifiedDrawer : Drawer {
 public:
  SD_DEVICE StratifiedDrawer(const Mask& mask, int64_t sample)
      : Drawer(mask, sample), count_(uint32_t(mask.strata)), orders_(count_, uint32_t(mask.prime)) {
    sample_ %= count_;
  }

  SD_DEVICE uint32_t operator()(int64_t example, uint32_t position) const {
    return for_channels(stratified_word<DeviceLane>(stream_, orders_, count_, position, number_of(example), sample_));
  }

 private:
  uint32_t count_;
  Orders<OneHalf> orders_;
};

struct alignas(16) WindowMemory {
  uint32_t words[2][kWindowWords];
};

// A tile's words, of which line(group)[pixel] counts both from the tile's first. Every thread must construct it.
template <class Draw = Drawer>
class Window {
 public:
  SD_DEVICE Window(WindowMemory& memory, const WordSource& source, const Tiling& tiling, const Tile& tile) {
    const Mask& mask = source.mask;
    const bool one_line = source.kind == WordSource::kNoMask || mask.coupled;
    const int lines = one_line ? 1 : tile.groups(), pitch = int(source.window.length), count = lines * pitch;
    const int64_t first_group = one_line ? 0 : tile.first_group();
    uint32_t *words = memory.words[0], *spare = memory.words[1];

    // Sets each word to word_at(line, offset), where the offset counts from the start of the lead.
    const auto fill = [&](auto word_at) {
      SD_ROLLED
      for (int i = threadIdx.x; i < count; i += kThreads) {
        const int line = source.window.divide(i), offset = i - line * pitch;
        words[i] = offset < tiling.lead + tile.pixels ? word_at(line, offset) : 0u;
      }
      __syncthreads();
    };

    if (source.kind == WordSource::kNoMask) {
      fill([](int, int) { return 0u; });
    } else if (source.kind == WordSource::kStored) {
      fill([&](int line, int offset) {
        return source.stored.line(tile.sample, first_group + line)[tile.first_pixel() + offset];
      });
    } else if (source.kind == WordSource::kMaps) {
      const Draw draw(mask, tile.sample);
      const Cursor cell(tiling.cells, tile.first_pixel());
      const int examples = cell.laps(tile.pixels - 1) + 1;
      SD_ROLLED
      for (int i = threadIdx.x; i < lines * examples; i += kThreads)
        spare[i] = draw(cell.lap + i % examples, uint32_t(first_group + i / examples));
      __syncthreads();
      fill([&](int line, int offset) { return spare[line * examples + cell.laps(offset)]; });
    } else if (source.kind == WordSource::kCells) {
      const Draw draw(mask, tile.sample);
      const Cursor cell(tiling.cells, tile.first_pixel());
      fill([&](int line, int offset) {
        return draw(cell.lap + cell.laps(offset), mask.position(first_group + line, 0, 0, cell.place(offset)));
      });
    } else {
      const Draw draw(mask, tile.sample);
      // Counting from `lead` examples earlier keeps the first pixel positive.
      const Cursor x(source.axes[2], tile.first_pixel() + tiling.lead * (tiling.cells.length - 1));
      const Cursor y(source.axes[1], x.lap), z(source.axes[0], y.lap);
      const Prefix fits_z(z, mask.origins(0)), fits_y(y, mask.origins(1)), fits_x(x, mask.origins(2));
      fill([&](int line, int offset) {
        const int down = x.laps(offset), deeper = y.laps(down);
        if (!(fits_z.holds(z, deeper) & fits_y.holds(y, down) & fits_x.holds(x, offset))) return 0u;
        const uint32_t position = mask.position(first_group + line, z.place(deeper), y.place(down), x.place(offset));
        return draw(z.lap + z.laps(deeper) - tiling.lead, position);
      });
      SD_ROLLED
      for (int number = 0; number < source.pass_count; ++number) {
        const Pass<int> pass = source.passes[number];
        SD_ROLLED
        for (int i = threadIdx.x; i < count; i += kThreads) spare[i] = pass(words, i);
        uint32_t* const done = spare;
        spare = words, words = done;
        __syncthreads();
      }
    }
    words_ = words + tiling.lead;
    pitch_ = one_line ? 0 : pitch;
  }

  SD_DEVICE const uint32_t* line(int group) const { return words_ + group * pitch_; }

 private:
  const uint32_t* words_;
  int pitch_;
};

// What a sample's kept values are multiplied by.
struct Gains {
  double scale;
  const double* scales;

  static Gains of(const Mask* mask) { return mask ? Gains{mask->scale, mask->scales} : Gains{1, nullptr}; }

  SD_DEVICE double operator[](int64_t sample) const { return scales ? scales[sample] : scale; }
};

}  // namespace structdrop
