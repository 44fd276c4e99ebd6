// Direct convolution of any geometry, as a matrix product whose left operand is read where it lies.
#pragma once

#include "formats.h"
#include "gemm.h"
#include "kernel.h"

namespace structdrop {

class Direct final : public Kernel {
 public:
  // Unless `packs_ahead`, each piece of work packs the weights that it needs. A null format is float32.
  Direct(const Layer& layer, const Pipeline& pipeline, bool packs_ahead, const Format* format = nullptr);

  int64_t packed_floats() const override { return packs_ahead_ ? layer_.groups * columns_ * column_words_ : 0; }
  int64_t pack_pieces() const override { return packs_ahead_ ? layer_.groups * ceil_div(columns_, kPanel) : 0; }
  void pack(int64_t piece) const override;
  void feed(const Group& group, const Stage& stage) const override;

  // These boxes of the output, for the channels from `first` to `last` of one group.
  void compute_boxes(const Group& group, const std::vector<Box>& boxes, int64_t first, int64_t last) const;

 private:
  // The outputs of a transposed convolution that meet the same taps. Any other has one phase.
  struct Phase {
    int64_t start[3];              // in the output
    std::vector<int64_t> taps;     // their numbers in the weight
    std::vector<int64_t> offsets;  // three for each tap: where it reads, from the lowest that any does
    int64_t depth_before, words_before;
  };
  struct Cells;

  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override;
  void run_boxes(const Group& group, const std::vector<Box>& boxes, int64_t first_slab, int64_t last_slab,
                 int64_t slab) const;
  void pack_panel(int64_t channel_group, int64_t column, float* panel) const;
  void pack_floats(int64_t channel_group, int64_t column, float* panel) const;
  bool round_stage(const Group& group, const Stage& stage, std::vector<float>& steps) const;
  void list_kept(Cells& cells, int64_t row) const;
  const float* with_skipped(const float* shift, const float* panels, int64_t columns, const int32_t* kept,
                            int64_t count) const;
  void multiply(const Cells& cells, const Phase& phase, const float* panels, int64_t channel_group, int64_t first,
                int64_t last, int64_t out_shift) const;
  void multiply_narrow(const Cells& cells, const Phase& phase, const float* panels, Span channels) const;
  void finish(const Cells& cells, int64_t at, int64_t count, Span channels, int64_t out_shift) const;
  void multiply_planes(const Cells& cells, const float* stages, const float* planes, int64_t plane,
                       const float* weights) const;

  const int64_t in_, out_, columns_, depth_;  // of one group of channels; the columns are whole vectors
  const bool packs_ahead_;
  const Format* const format_;
  const int64_t per_word_;
  int64_t column_words_;            // of packed weights
  std::unique_ptr<Direct> exact_;  // in float32, for the boxes that the format cannot hold
  bool by_planes_, staged_;
  int64_t grid_[3], lowest_[3], reach_[3], in_step_[3], out_step_[3];
  std::vector<Phase> phases_;
};

// The cells of a piece of work, in runs that have the same kept channels.
struct Direct::Cells {
  std::vector<const float*> in, residual, centre;
  std::vector<float*> out;
  std::vector<int64_t> offsets, line_ends, run_ends, kept_counts;
  std::vector<int32_t> kept;
  std::vector<float> steps;            // of a narrow format
  std::vector<TokenWords::Cell> bits;  // if the epilogue has a transposed mask
  int64_t length;

  void clear() {
    in.clear(), residual.clear(), out.clear(), offsets.clear(), line_ends.clear(), run_ends.clear(),
        kept_counts.clear(), bits.clear(), centre.clear(), steps.clear();
  }

  void add_line(const float* from, int64_t from_step, float* to, const float* added, int64_t to_step, int64_t count) {
    const size_t size = in.size();
    line_ends.push_back(int64_t(size) + count);
    in.resize(size + count), out.resize(size + count), residual.resize(added ? size + count : 0);
    for (int64_t i = 0; i < count; ++i) in[size + i] = from + i * from_step, out[size + i] = to + i * to_step;
    for (int64_t i = 0; added && i < count; ++i) residual[size + i] = added + i * to_step;
  }
};

}  // namespace structdrop
