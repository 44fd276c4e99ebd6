// A pipeline of layers as Python passes it. structdrop_fast/_kernels/cpu/layer.py explains the fields.
//
// Every map is float32, as (rows, depth, height, width, channels).
#pragma once

#include "../common/activations.h"
#include "../common/mask.h"

namespace structdrop {

constexpr int64_t kAbsent = -1;  // in place of a tensor's number

// A map's memory: one of the call's tensors, a place in the arena, or one in the arena of a group of rows.
struct Place {
  enum Kind : int64_t { kNone, kTensor, kArena, kGroupArena } kind;
  int64_t at;    // the tensor's number; or else an offset in floats, which in a group's arena counts for each row
  int64_t rows;  // of a tensor. Fewer than the layer's repeat.
};

// Some channels of a layer's input, from a map of `size` that is resized as it is read.
struct Input {
  Place place;
  int64_t channels, size[3];
  enum Mode : int64_t { kNearest, kLinear, kAlignedCorners } mode;
};

// Where attention finds a vector for each head and token, in rows of so many floats.
struct Heads {
  Place place;
  int64_t floats, offset, count, head_step, token_step, width;
};

// structdrop_fast/_ir/cores.py explains the fields. The layer's mask is that of the weights.
struct Attention {
  Heads queries, keys, values, bias;  // the bias's tokens are queries, and its width is the keys
  int64_t key_count, causal, safe, fills;
  double scale;
  Place key_span;
};

// x * operand or x + operand, for a tensor with a value for each channel, or else for a number.
struct Term {
  int64_t adds, tensor;
  double number;
};

// The steps of a prologue or an epilogue that treat all rows and cells alike: terms, and then an activation.
struct Steps {
  const Term* terms;
  int64_t term_count;
  Activation activation;
  Term slope;  // of kPrelu
};

struct Layer {
  enum Kind : int64_t {
    kMap,
    kDirect,
    kWinograd,
    kSmallWinograd,
    kDepthwise,
    kAverage,
    kMaximum,
    kMean,
    kMoments,
    kAttention
  } kind;
  int64_t rows, in_channels, out_channels, groups, transposed;
  int64_t in[3], out[3], taps[3], stride[3], dilation[3], padding[3];
  int64_t weight, out_step, in_step, tap_step;
  enum Compute : int64_t { kFloat32, kInt16, kBf16, kInt8, kInt7, kComputes } compute;  // the format of its products
  Place centre, centre_product;  // if set, only the input's deviation from the first is rounded
  const Attention* attention;  // of kAttention
  Place span;                  // for each row, the first cell to compute and the one after the last

  // The prologue: mask(gate * activation(terms(norm(inputs)))).
  const Input* inputs;
  int64_t input_count;
  Place moments;        // a scale and a shift for each row and channel, from a kMoments layer
  int64_t layer_norm;   // over the channels of each cell
  double eps;           // of that, or of kMoments
  Steps prologue;
  Place gate;
  const Mask* mask;     // or null
  int64_t masks_first;  // before the activation, which maps 0 to 0
  double counted_eps;   // if not negative, the mask's scale comes from a count of its cells
  const Mask* token_mask;  // or null; a transposed mask, which comes last

  // The epilogue: activation(row_mask(token_mask(terms(y))) + residual).
  Steps epilogue;
  const Mask* out_token_mask;  // only of a kDirect layer that reads each cell for itself
  const Mask* row_mask;
  const Mask* live;  // the others are never read, and so not written
  Place residual, result;
  int64_t feeds_next;  // it has no result, as the next layer computes it band by band
};

// Layers that run one after another on each group of rows, while those are in the cache.
struct Segment {
  int64_t layers, group_rows, arena_floats;  // the last is for each row of a group
};

struct Pipeline {
  const Layer* layers;
  const Segment* segments;
  int64_t segment_count, most_threads;
  float* const* tensors;
  const int64_t *state, *offsets;  // of every mask
  float *arena, *group_arenas;
  float* packed;       // if set, room for all the packed weights; or else each segment packs into scratch memory
  int64_t* is_packed;  // whether they are there already. Set afterwards, unless a weight needs care.
  double* seconds;  // if set, gets each layer's time, over all threads that take groups of their own
  int64_t* pieces;  // if set, gets the pieces that each layer's work was last cut into
};

}  // namespace structdrop
