// A mask as Python passes it, and where its words lie in the stream. structdrop_fast/_keys/mask.py explains the fields.
#pragma once

#include "philox.h"

namespace structdrop {

enum Dtype : int64_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

struct Mask {
  int64_t samples, examples, channels;
  int64_t size[3], block[3];
  int64_t coupled, shared, site_word, threshold;
  int64_t strata, prime;  // the samples of a stratified mask, or else 0, and the least prime from there
  int64_t pitch;          // the positions from one group of channels to the next; 0 stands for a group's origins
  double scale;
  const double* scales;  // if set, replaces `scale` for each sample
  const int64_t* state;  // the seed, the first sample, the first example
  const int64_t* offsets;  // if set, how far each example lies from the first; else they are consecutive

  SD_INLINE int64_t origins(int axis) const { return size[axis] - block[axis] + 1; }
  SD_INLINE int64_t cells() const { return size[0] * size[1] * size[2]; }
  SD_INLINE int64_t drawn_channels() const { return coupled ? 1 : channels; }
  SD_INLINE int64_t groups() const { return (drawn_channels() + 31) / 32; }
  SD_INLINE bool single_cells() const { return block[0] * block[1] * block[2] == 1; }
  SD_INLINE bool whole_map() const { return origins(0) * origins(1) * origins(2) == 1; }
  SD_INLINE double scale_of(int64_t row) const { return scales ? scales[row / examples] : scale; }

  // The same words in the shape that is cheapest to draw: one cell if the whole map shares it, one line if cells are
  // independent.
  SD_INLINE Mask flattened() const {
    if (!whole_map() && !single_cells()) return *this;
    Mask flat = *this;
    for (int axis = 0; axis < 3; ++axis) flat.size[axis] = flat.block[axis] = 1;
    if (!whole_map()) flat.size[2] = cells();
    return flat;
  }

  // The bits of a group's word that stand for a channel.
  SD_INLINE uint32_t bits_of(int64_t group) const {
    const int64_t left = drawn_channels() - 32 * group;
    return left >= 32 ? ~0u : (1u << left) - 1;
  }

  SD_INLINE Stream stream() const { return {uint64_t(state[0]), uint64_t(threshold), uint32_t(site_word), bits_of(0)}; }

  // A window's halo also asks for examples outside the batch, whose words it never uses.
  SD_INLINE uint32_t offset(int64_t index) const {
    return uint32_t(offsets && uint64_t(index) < uint64_t(examples) ? offsets[index] : index);
  }

  // The counter's first three words.
  SD_INLINE uint32_t position(int64_t group, int64_t z, int64_t y, int64_t x) const {
    const int64_t first = group * (pitch ? pitch : origins(0) * origins(1) * origins(2));
    return uint32_t(first + (z * origins(1) + y) * origins(2) + x);
  }
  SD_INLINE uint32_t example(int64_t row) const { return shared ? 0 : uint32_t(state[2]) + offset(row % examples); }
  SD_INLINE uint32_t sample(int64_t row) const {
    return (uint32_t(state[1]) + uint32_t(row / examples)) & ((1u << kSampleBits) - 1);
  }
};

// out = mask(x) on dense tensors of (rows, channels, cells) or (rows, cells, channels).
struct Drop {
  const void* x;
  void* out;  // may be x
  int64_t dtype, channels_last;
  int64_t rows, in_rows, channels, cells;  // output row r comes from input row r % in_rows
  const Mask* mask;
};

}  // namespace structdrop
