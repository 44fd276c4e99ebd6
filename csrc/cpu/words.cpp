#include "words.h"

#include "runtime.h"
#include "simd.h"
#include "strata.h"

namespace structdrop {
namespace {

// The words of a window of origins. Each lane has its own counter, so small maps fill vectors too.
uint32_t* fired_words(const Mask& mask, const Window& w) {
  thread_local Scratch<uint32_t> scratch;
  const int64_t per_row = w.groups * w.cells(), count = w.rows * per_row, padded = round_up(count, kLanes);
  uint32_t* const words = scratch.get(3 * padded);  // first the positions
  uint32_t* const examples = words + padded;
  uint32_t* const samples = examples + padded;

  uint32_t* line = words;
  for (int64_t g = 0; g < w.groups; ++g)
    for (int64_t z = 0; z < w.extent[0]; ++z)
      for (int64_t y = 0; y < w.extent[1]; ++y, line += w.extent[2]) {
        const uint32_t first = mask.position(w.group + g, w.start[0] + z, w.start[1] + y, w.start[2]);
        for (int64_t x = 0; x < w.extent[2]; ++x) line[x] = first + uint32_t(x);
      }
  for (int64_t r = 0; r < w.rows; ++r) {
    if (r) std::copy_n(words, per_row, words + r * per_row);
    std::fill_n(examples + r * per_row, per_row, mask.example(w.row + r));
    const uint32_t sample = mask.sample(w.row + r);
    std::fill_n(samples + r * per_row, per_row, mask.strata ? sample % uint32_t(mask.strata) : sample);
  }
  for (int64_t i = count; i < padded; ++i) words[i] = examples[i] = samples[i] = 0;
  if (mask.strata) {
    fire_stratified(mask, words, examples, samples, padded);
    return words;
  }

  const Stream stream = mask.stream();
  const bool coupled = mask.coupled;
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Words fired =
        fired_word<VectorLanes>(stream, load<Words>(words + i), load<Words>(examples + i), load<Words>(samples + i));
    store(words + i, coupled ? 0u - fired : fired);
  }
  return words;
}

// words[i] |= words[i + k * stride] for k < length, in log2(length) passes. Needs kLanes words to spare at the end.
void or_ahead(uint32_t* words, int64_t count, int64_t stride, int64_t length) {
  for (int64_t done = 1; done < length;) {
    const int64_t step = std::min(done, length - done), ahead = step * stride;
    for (int64_t i = 0; i + ahead < count; i += kLanes)
      store(words + i, load<Words>(words + i) | load<Words>(words + i + ahead));
    done += step;
  }
}

// Calls line(offset) for each line of a box of `extent` that lies in each of `count` larger boxes of `outer`.
template <class Line>
void each_line(int64_t count, const int64_t* outer, const int64_t* extent, Line line) {
  for (int64_t box = 0; box < count; ++box)
    for (int64_t z = 0; z < extent[0]; ++z)
      for (int64_t y = 0; y < extent[1]; ++y) line(((box * outer[0] + z) * outer[1] + y) * outer[2]);
}

// Copies in whole vectors, so it reads and writes up to kLanes - 1 words too many.
SD_INLINE void copy_line(const uint32_t* from, int64_t count, uint32_t* to) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load<Words>(from + i));
}

}  // namespace

const uint32_t* dropped_words(const Mask& mask, const Window& window) {
  if (mask.single_cells()) return fired_words(mask, window);

  // A cell is covered from up to block - 1 cells back. Lay those origins in a zeroed box that reaches so far back;
  // then a cell is the OR of the block of words ahead of it, and one flat pass serves all lines, groups and rows.
  Window origins = window;
  int64_t box[3], offset = 0;
  for (int a = 0; a < 3; ++a) {
    const int64_t back = window.start[a] - mask.block[a] + 1;
    origins.start[a] = std::max<int64_t>(back, 0);
    origins.extent[a] = std::min(mask.origins(a), window.start[a] + window.extent[a]) - origins.start[a];
    box[a] = window.extent[a] + mask.block[a] - 1;
    offset = offset * box[a] + origins.start[a] - back;
  }
  thread_local Scratch<uint32_t> box_scratch, cell_scratch;
  const int64_t boxes = window.rows * window.groups, count = boxes * box[0] * box[1] * box[2];
  uint32_t* const spread = box_scratch.get(count + 2 * kLanes);
  std::fill_n(spread, count + 2 * kLanes, 0u);

  const uint32_t* from = fired_words(mask, origins);
  each_line(boxes, box, origins.extent, [&](int64_t at) {
    copy_line(from, origins.extent[2], spread + offset + at);
    store(spread + offset + at + origins.extent[2], Words{});
    from += origins.extent[2];
  });
  or_ahead(spread, count, 1, mask.block[2]);
  or_ahead(spread, count, box[2], mask.block[1]);
  or_ahead(spread, count, box[1] * box[2], mask.block[0]);

  uint32_t* const cells = cell_scratch.get(boxes * window.cells() + kLanes);
  uint32_t* to = cells;
  each_line(boxes, box, window.extent, [&](int64_t at) {
    copy_line(spread + at, window.extent[2], to);
    to += window.extent[2];
  });
  return cells;
}

}  // namespace structdrop
