// The mask kernel: the mask and the fan-out to samples in one pass. Also counts dropped cells.
#include <type_traits>

#include "dtypes.h"
#include "runtime.h"
#include "words.h"

namespace structdrop {
namespace {

constexpr int64_t kMostWords = 4096;   // in a piece: 16 KB of bits stay in the first cache
constexpr int64_t kLeastWords = 1024;  // a smaller piece is not worth a thread

// Cuts (rows, groups, *size) into windows whose cells are consecutive in memory.
class Pieces {
 public:
  Pieces(int64_t rows, int64_t groups, const int64_t* size, bool channels_last, int64_t threads)
      : whole_{rows, groups, size[0], size[1], size[2]} {
    int64_t room = std::clamp(rows * groups * size[0] * size[1] * size[2] / (4 * threads), kLeastWords, kMostWords);
    // Channels-last memory is read in order only if a piece has all of a cell's channels.
    const int64_t least_groups = channels_last ? std::min<int64_t>(groups, 64) : 1;
    room /= least_groups;
    for (int axis = 4; axis >= 0; --axis) {
      if (axis == 1) room *= least_groups;
      counts_[axis] = ceil_div(whole_[axis], room);
      step_[axis] = ceil_div(whole_[axis], counts_[axis]);
      counts_[axis] = ceil_div(whole_[axis], step_[axis]);
      room = counts_[axis] == 1 ? room / whole_[axis] : 1;
    }
  }

  int64_t count() const { return counts_[0] * counts_[1] * counts_[2] * counts_[3] * counts_[4]; }

  Window operator[](int64_t index) const {
    int64_t at[5], n[5];
    for (int axis = 4; axis >= 0; index /= counts_[axis--]) {
      at[axis] = index % counts_[axis] * step_[axis];
      n[axis] = std::min(step_[axis], whole_[axis] - at[axis]);
    }
    return {at[0], n[0], at[1], n[1], {at[2], at[3], at[4]}, {n[2], n[3], n[4]}};
  }

 private:
  int64_t whole_[5], step_[5], counts_[5];
};

// One row of a piece, with the word of a group and a cell at words[group * group_stride + cell * cell_stride].
struct Part {
  int64_t row, channel, channels, cell, cells;
  const uint32_t* words;
  int64_t group_stride, cell_stride;
  bool streams;
};

template <class Dtype>
class Applier {
  using Stored = typename Dtype::Stored;
  using Real = typename Dtype::Real;
  static constexpr int kWidth = SD_VECTOR_BYTES / sizeof(Real);

 public:
  static void apply(const Drop& job, const Part& part) {
    const Applier applier(job, part.row, part.streams);
    job.channels_last ? applier.by_cell(job, part) : applier.by_channel(job, part);
  }

 private:
  Applier(const Drop& job, int64_t row, bool streams)
      : x_(static_cast<const Stored*>(job.x) + row % job.in_rows * job.channels * job.cells),
        out_(static_cast<Stored*>(job.out) + row * job.channels * job.cells),
        gain_(Real(job.mask->scale_of(row))),
        streams_(streams) {}

  // N values from offset `at`, which are N channels or N cells of one channel.
  template <int N>
  SD_INLINE void values(int64_t at, Vec<uint32_t, N> dropped) const {
    write<N>(at, zero_where<N>(dropped, Dtype::template read<N>(x_ + at) * gain_));
  }

  template <int N>
  SD_INLINE void write(int64_t at, Vec<Real, N> v) const {
    if constexpr (std::is_same_v<Stored, float> && N == kLanes)
      if (streams_ && reinterpret_cast<uintptr_t>(out_ + at) % sizeof v == 0) return stream(out_ + at, v);
    Dtype::template write<N>(out_ + at, v);
  }

  SD_INLINE void by_channel(const Drop& job, const Part part) const {
    using Bits = Vec<uint32_t, kWidth>;
    const int64_t cells = job.cells, whole = part.cells / kWidth * kWidth;
    for (int64_t c = 0; c < part.channels; ++c) {
      const int64_t at = (part.channel + c) * cells + part.cell;
      const uint32_t* const words = part.words + c / 32 * part.group_stride;
      const uint32_t bit = 1u << (c % 32);
      if (part.cell_stride) {
        for (int64_t i = 0; i < whole; i += kWidth) values<kWidth>(at + i, load<Bits>(words + i) & bit);
        for (int64_t i = whole; i < part.cells; ++i)
          values<1>(at + i, Vec<uint32_t, 1>{words[i] & bit});
      } else if (*words & bit) {
        const int64_t streamed = streams_ ? whole : 0;
        for (int64_t i = 0; i < streamed; i += kWidth) write<kWidth>(at + i, Vec<Real, kWidth>{});
        std::memset(out_ + at + streamed, 0, (part.cells - streamed) * sizeof(Stored));
      } else {
        for (int64_t i = 0; i < whole; i += kWidth) values<kWidth>(at + i, Bits{});
        for (int64_t i = whole; i < part.cells; ++i) values<1>(at + i, Vec<uint32_t, 1>{});
      }
    }
  }

  SD_INLINE void by_cell(const Drop& job, const Part part) const {
    const int64_t channels = job.channels;
    for (int64_t i = 0; i < part.cells; ++i) {
      const int64_t at = (part.cell + i) * channels + part.channel;
      const uint32_t* word = part.words + i * part.cell_stride;
      int64_t c = 0;
      for (; c + 32 <= part.channels; c += 32, word += part.group_stride) {
        const auto bits = splat<Vec<uint32_t, kWidth>>(*word);
        SD_UNROLL
        for (int j = 0; j < 32; j += kWidth)
          values<kWidth>(at + c + j, bits & lane_bits<kWidth>(j));
      }
      for (; c + kWidth <= part.channels; c += kWidth)
        values<kWidth>(at + c, *word & lane_bits<kWidth>(c % 32));
      for (; c < part.channels; ++c) values<1>(at + c, *word & lane_bits<1>(c % 32));
    }
  }

  const Stored* x_;
  Stored* out_;
  Real gain_;
  bool streams_;
};

auto applier_for(int64_t dtype) {
  switch (dtype) {
    case kFloat32: return Applier<Plain<float>>::apply;
    case kFloat64: return Applier<Plain<double>>::apply;
    case kFloat16: return Applier<Float16>::apply;
    default: return Applier<BFloat16>::apply;
  }
}

// An output that does not fit the last cache beside its input is best written past it, as memcpy does.
bool outgrows_cache(const Drop& job) {
  constexpr int64_t kCache = 24 << 20;  // what one core can count on; sysconf reports a whole socket's
  const bool whole_lines = (job.channels_last ? job.channels : job.cells) % 16 == 0;
  const int64_t bytes = (job.rows + job.in_rows) * job.channels * job.cells * 4;
  return job.dtype == kFloat32 && job.x != job.out && whole_lines && bytes > kCache;
}

Status drop(Drop job, int64_t threads) {
  const auto apply = applier_for(job.dtype);
  const Mask mask = job.mask->flattened();
  const bool by_cell = mask.cells() > 1, by_group = !mask.coupled;

  // Where nothing varies inside a row, it is one long run in either layout.
  const bool one_run = !by_cell && !by_group;
  if (one_run) job.cells *= std::exchange(job.channels, 1);
  job.channels_last = job.channels > 1 && (job.channels_last || job.cells == 1);

  // Pieces count words, and a word of one run stands for 32 cells.
  const int64_t unit = one_run ? 32 : 1;
  const int64_t line[3] = {1, 1, ceil_div(job.cells, unit)};
  const int64_t* const size = by_cell ? mask.size : line;
  const Pieces pieces(job.rows, ceil_div(job.channels, 32), size, job.channels_last, threads);
  const bool streams = outgrows_cache(job);

  return parallel_for(pieces.count(), threads, [&](int64_t index) {
    const Window piece = pieces[index];
    Window drawn = piece;
    if (!by_cell) drawn = {piece.row, piece.rows, piece.group, piece.groups, {0, 0, 0}, {1, 1, 1}};
    if (!by_group) drawn.group = 0, drawn.groups = 1;

    Part part;
    part.channel = 32 * piece.group;
    part.channels = std::min(32 * piece.groups, job.channels - part.channel);
    part.cell = ((piece.start[0] * size[1] + piece.start[1]) * size[2] + piece.start[2]) * unit;
    part.cells = std::min(piece.cells() * unit, job.cells - part.cell);
    part.words = dropped_words(mask, drawn);
    part.group_stride = by_group ? drawn.cells() : 0;
    part.cell_stride = by_cell;
    part.streams = streams;
    for (part.row = piece.row; part.row < piece.row + piece.rows; ++part.row) {
      apply(job, part);
      part.words += drawn.groups * drawn.cells();
    }
    if (streams) end_streaming();
  });
}

Status count_dropped(const Mask& original, int64_t* counts, int64_t threads) {
  const Mask mask = original.flattened();
  const int64_t weight = original.cells() / mask.cells();
  const Pieces pieces(mask.samples * mask.examples, mask.groups(), mask.size, false, threads);
  std::fill_n(counts, mask.samples, 0);
  return parallel_for(pieces.count(), threads, [&](int64_t index) {
    const Window piece = pieces[index];
    const uint32_t* word = dropped_words(mask, piece);
    for (int64_t row = piece.row; row < piece.row + piece.rows; ++row) {
      int64_t count = 0;
      for (int64_t group = piece.group; group < piece.group + piece.groups; ++group) {
        const uint32_t bits = mask.bits_of(group);
        for (int64_t i = piece.cells(); i > 0; --i) count += __builtin_popcount(*word++ & bits);
      }
      __atomic_fetch_add(counts + row / mask.examples, count * weight, __ATOMIC_RELAXED);
    }
  });
}

}  // namespace

SD_EXPORT int sd_drop(const Drop* job, int64_t threads) { return drop(*job, threads); }

SD_EXPORT int sd_count_dropped(const Mask* mask, int64_t* counts, int64_t threads) {
  return count_dropped(*mask, counts, threads);
}

}  // namespace structdrop
