// What the kernels of a pipeline have in common: their rows, their boxes, and a layer's prologue and epilogue.
#pragma once

#include <memory>
#include <vector>

#include "activations.h"
#include "layer.h"
#include "runtime.h"

namespace structdrop {

// A transposed mask, drawn for some rows: one bit for each token, and a word for each channel.
struct TokenWords {
  const uint32_t* words = nullptr;  // of (rows, groups of 32 tokens, cells of a token, channels)
  int64_t first_row, groups, cells, channels;

  struct Cell {
    const uint32_t* words;
    uint32_t bit;

    SD_INLINE Floats drop(Floats v, int64_t channel) const {
      return zero_where<kLanes>(load<Words>(words + channel) & bit, v);
    }
  };

  Cell at(int64_t row, int64_t cell) const {
    const int64_t token = cells > 1 ? cell / cells : cell, group = (row - first_row) * groups + token / 32;
    return {words + (group * cells + cell - token * cells) * channels, 1u << token % 32};
  }
};

// The rows that a segment's layers run on together.
struct Group {
  int64_t first, count;
  float* arena;
  TokenWords in_words = {}, out_words = {};  // of the layer that runs
};

struct Span {
  int64_t first, last;
};

// Cells of one row. Under a dilation d, the outputs with one residue modulo d are a map of their own, with no dilation.
struct Box {
  int64_t row, start[3], extent[3], residue[3] = {};

  int64_t cells() const { return extent[0] * extent[1] * extent[2]; }
};

constexpr int64_t cells_of(const int64_t (&size)[3]) { return size[0] * size[1] * size[2]; }

// Calls line(z, y) for each line of a box, counted from its start.
template <class Line>
SD_INLINE void each_line(const Box& box, Line line) {
  for (int64_t z = 0; z < box.extent[0]; ++z)
    for (int64_t y = 0; y < box.extent[1]; ++y) line(z, y);
}

// Cuts the maps of some rows into blocks of about `cells` cells: one box of a large map, or several whole small ones.
class Blocks {
 public:
  Blocks(std::vector<int64_t> rows, const int64_t (&size)[3], const int64_t (&residues)[3], int64_t cells,
         int64_t threads);
  // Or cuts lines of any lengths, one after another.
  Blocks(const std::vector<Box>& lines, int64_t cells, int64_t threads);

  int64_t count() const { return count_; }
  void boxes(int64_t block, std::vector<Box>& boxes) const;

 private:
  std::vector<int64_t> rows_;
  int64_t size_[3], residues_[3], parts_[3], maps_, count_;
  std::vector<std::vector<Box>> listed_;
};

// A layer's `Steps`, as activation(x * scale + shift). The vectors are padded, so a whole one can be loaded at any
// channel.
struct FoldedSteps {
  std::vector<float> scale, shift, slopes;
  Activation activation;

  FoldedSteps(const Steps& steps, int64_t channels, const Pipeline& pipeline);

  // An activation that is no clamp, in place, on the channels from `first` to `last`. `cells` points at the first.
  void activate(float* cells, int64_t pitch, int64_t count, int64_t first, int64_t last) const;
  void activate(float* const* cells, int64_t shift, int64_t count, int64_t first, int64_t last) const;
};

// A box of a layer's input in scratch memory, as (*extent, pitch). Neighbouring cells lie `step` apart in the input.
struct Stage {
  Box box;  // it may reach beyond the map
  int64_t step[3];
  int64_t first, last;  // its channels; the first is a multiple of kLanes
  float* data;
  int64_t pitch;

  float* cell(int64_t z, int64_t y, int64_t x) const {
    return data + ((z * box.extent[1] + y) * box.extent[2] + x) * pitch;
  }
};

// A layer, ready for one call. `pack` must have run for all its pieces before `run` does.
class Kernel {
 public:
  Kernel(const Layer& layer, const Pipeline& pipeline);
  virtual ~Kernel() = default;

  virtual int64_t packed_floats() const { return 0; }
  virtual int64_t pack_pieces() const { return 0; }
  virtual void pack(int64_t) const {}
  void give(float* packed) { packed_ = packed; }
  bool tame() const { return tame_; }

  // Returns the number of pieces that it was cut into, or -1 if memory ran out.
  int64_t run(const Group& group, int64_t threads) const;

  // For a layer that feeds the next: its result in the part of a stage that lies inside the map.
  virtual void feed(const Group&, const Stage&) const {}
  const Kernel* feeder = nullptr;

 protected:
  virtual int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const = 0;

  template <class Work>
  static int64_t in_pieces(int64_t pieces, int64_t threads, Work work) {
    return parallel_for(pieces, threads, work) == kOk ? pieces : -1;
  }

  float* row_of(const Place& place, const Group& group, int64_t row, int64_t floats) const;
  float* result(const Group& group, int64_t row) const;
  const float* residual(const Group& group, int64_t row) const;

  // The cells of `span` in a row, or without one all `count`.
  Span span_of(const Place& span, const Group& group, int64_t row, int64_t count) const;
  // The blocks of a grid, or for a layer with a span those of its cells.
  Blocks blocks_of(const Group& group, std::vector<int64_t> rows, const int64_t (&grid)[3], int64_t cells,
                   int64_t threads) const;

  // The outputs along an axis that have this box's residue.
  int64_t outputs(const Box& box, int axis) const {
    return ceil_div(layer_.out[axis] - box.residue[axis], spread_[axis]);
  }

  // Fills a stage through the prologue, and with `padding` outside the map.
  void fill(const Group& group, const Stage& stage, float padding = 0) const;
  // The part of a stage that lies inside the map, counted from the stage's start.
  Box inside(const Stage& stage) const;
  // Whether the prologue is at most a mask of whole channels with a fixed scale.
  bool only_drops_channels() const;
  // The channels that such a mask keeps in a row. Returns their number.
  int64_t kept_channels(int64_t row, int32_t* kept) const;

  const Layer& layer_;
  const Pipeline& pipeline_;
  int64_t spread_[3];    // the dilation, where the output splits by residue; or else 1
  int64_t residues_[3];  // those that have an output
  Mask mask_{};
  FoldedSteps prologue_, epilogue_;  // `epilogue_` has the scales of its masks in it
  float* packed_ = nullptr;
  mutable std::atomic<bool> tame_{true};  // no weight that has been packed is too large for this kernel, or NaN

 private:
  Mask bound(const Mask& mask) const;
  void apply(const Group& group, const Stage& stage, const Box& part, bool in_place) const;
  void read_line(const Input& source, const float* map, const int64_t (&start)[3], int64_t step, int64_t count,
                 Span channels, float* to, int64_t pitch) const;
  TokenWords draw_tokens(const Mask& mask, int64_t channels, const Group& group, const std::vector<int64_t>& rows,
                         int64_t threads, Scratch<uint32_t>& scratch) const;
  void write_dropped(const Group& group, int64_t row) const;

  std::vector<double> mask_scales_;
  enum RowState : char { kComputed, kDropped, kUnneeded };
  std::vector<RowState> row_states_;
};

std::unique_ptr<Kernel> make_direct(const Layer& layer, const Pipeline& pipeline);
std::unique_ptr<Kernel> make_winograd(const Layer& layer, const Pipeline& pipeline);
std::unique_ptr<Kernel> make_depthwise(const Layer& layer, const Pipeline& pipeline);
std::unique_ptr<Kernel> make_attention(const Layer& layer, const Pipeline& pipeline);
std::unique_ptr<Kernel> make_map(const Layer& layer, const Pipeline& pipeline);
std::unique_ptr<Kernel> make_moments(const Layer& layer, const Pipeline& pipeline);

}  // namespace structdrop
