// A narrow number format, as the convolutions see it: how to round inputs and weights, and how to multiply them.
//
// Words lie in arrays of float, so that a kernel addresses every format alike. Word j of a cell with n words holds the
// channels j, j + n, and so on. Channels come in multiples of four, and a vector's room must follow each array.
#pragma once

#include "activations.h"
#include "gemm.h"
#include "layer.h"

namespace structdrop {

constexpr int kMostTileRows = 6;
constexpr uint32_t kLargeBits = 0x53800000u;  // 2^40: from there on a sum of squares could overflow
constexpr int64_t kPanelHeader = 2;  // a packed column starts with its scale, and the start of its sum

// out = clamp(steps * (in . weights) + centre * scale + shift + residual), for a few rows and any number of columns.
struct NarrowTile {
  const float* const* in;
  float* const* out;
  const float *const *residual, *const *centre;  // or null
  const float* steps;
  int64_t rows, out_shift;  // the second is added to `out`, `residual` and `centre`
  const int64_t* offsets;   // of the runs of words in each row
  int64_t runs, length;
  const float* panels;
  int64_t column_words, words_before;  // of a column in all its parts, and in those before this one
  int64_t columns;
  const float *scale, *shift;
  Clamp clamp;
};

// to = cells * gains - centre, as dense cells. The gains and the centre may be null.
struct Deviation {
  const float* gains;
  Matrix<const float> centre;
  float* to;
};

struct Format {
  int64_t per_word, tile_rows;
  bool by_norm;
  float limit;  // of the rounded inputs' magnitude or norm; 0 for a format without a scale
  double cost;  // the time of its products over float32's; 0 if this processor has only the portable form

  // Rounds cells of `channels`, each divided by its step. `to` may be `from`.
  void (*convert)(const float* from, int64_t pitch, int64_t cells, int64_t channels, const float* steps, float* to,
                  int64_t to_pitch);
  // Rounds a panel of (runs, channels, width), with a scale for each column.
  void (*pack)(const float* panel, int64_t runs, int64_t channels, int64_t width, float* to);
  void (*multiply)(const NarrowTile& tile);

  // The size of each cell, or of its deviation: its norm, or its largest magnitude.
  void measure(Matrix<const float> cells, int64_t count, int64_t channels, float* sizes,
               const Deviation* deviation = nullptr) const;
  float step(float size) const { return limit ? (size > 1e-15f ? size : 1e-15f) * (1 / limit) : 1; }
};

// Null for float32.
const Format* format_of(Layer::Compute compute);

}  // namespace structdrop
