// The parts of the direct convolution that only narrow formats need.
#include <cmath>

#include "direct.h"

namespace structdrop {

// Fills a stage with words, and gives each of its cells a step: its own under one tap, or else that of all the stage.
// False if a value is huge or not finite, or so much larger than most that they would round to little.
bool Direct::round_stage(const Group& group, const Stage& stage, std::vector<float>& steps) const {
  const Layer& l = layer_;
  const int64_t cells = stage.box.cells(), width = stage.box.extent[2], words = in_ / per_word_;
  const bool by_cell = depth_ == in_ && !l.transposed;
  const float* const centre = row_of(l.centre, group, stage.box.row, cells_of(l.in) * in_);
  // A long line is taken in pieces that stay in the cache.
  const int64_t most = by_cell && cells == width ? std::max<int64_t>((10 << 10) / in_, 8) : width;
  thread_local Scratch<float> scratch;
  steps.assign(cells, 0);
  // Under one tap and at most a mask of channels, the source is read where it lies. A dropped NaN then takes float32.
  const bool in_place = by_cell && only_drops_channels() && inside(stage).cells() == cells;
  const float* const source = in_place ? row_of(l.inputs->place, group, stage.box.row, cells_of(l.in) * in_) : nullptr;
  thread_local std::vector<float> gains;
  if (in_place && l.mask) {
    thread_local std::vector<int32_t> kept;
    kept.resize(in_), gains.assign(in_, 0);
    for (int64_t n = kept_channels(stage.box.row, kept.data()); n--;) gains[kept[n]] = float(mask_.scale);
  }
  for (int64_t first = 0; first < width; first += most) {
    Stage piece = stage;
    piece.box.start[2] += first * stage.step[2], piece.box.extent[2] = std::min(most, width - first);
    const int64_t count = piece.box.cells();
    piece.data = scratch.get(count * in_ + kLanes);
    if (!in_place) fill(group, piece);
    float* const sizes = &steps[first];
    const Box part = inside(piece);
    each_line(part, [&](int64_t z, int64_t y) {
      const int64_t at[] = {part.start[0] + z, part.start[1] + y, part.start[2]};
      int64_t cell = 0;
      for (int a = 0; a < 3; ++a) cell = cell * l.in[a] + piece.box.start[a] + at[a] * piece.step[a];
      if (!part.extent[2]) return;
      float* const to = piece.cell(at[0], at[1], at[2]);
      const int64_t pitch = piece.step[2] * in_;
      const Deviation deviation{
          in_place && l.mask ? gains.data() : nullptr, {centre ? centre + cell * in_ : nullptr, pitch}, to};
      format_->measure({in_place ? source + cell * in_ : to, in_place ? pitch : in_}, part.extent[2], in_,
                       sizes + (at[0] * piece.box.extent[1] + at[1]) * width + at[2],
                       centre || in_place ? &deviation : nullptr);
    });
    uint32_t bits = 0;
    for (int64_t i = 0; i < count; ++i) bits = std::max(bits, load<uint32_t>(sizes + i));
    if (bits >= kLargeBits) return false;
    const float largest = load<float>(&bits), least = largest * (format_->by_norm ? 1.f / 256 : 1.f / 16);
    int64_t balance = 0;
    for (int64_t i = 0; i < count && !by_cell && format_->limit; ++i)
      balance += (sizes[i] > 0) * (sizes[i] < least ? -1 : 1);
    if (balance < 0) return false;
    const float window = format_->by_norm ? largest * std::sqrt(float(cells_of(l.taps))) : largest;
    for (int64_t i = 0; i < count; ++i) sizes[i] = format_->step(by_cell ? sizes[i] : window);
    format_->convert(piece.data, in_, count, in_, sizes, stage.data + first * words, words);
  }
  return true;
}

void Direct::multiply_narrow(const Cells& cells, const Phase& phase, const float* panels, Span channels) const {
  const auto [first, last] = channels;
  const bool masks = layer_.out_token_mask;
  NarrowTile tile{nullptr, nullptr, nullptr, nullptr, nullptr, 0, first, cells.offsets.data(),
                  int64_t(cells.offsets.size()), cells.length, panels, column_words_, phase.words_before, last - first,
                  &epilogue_.scale[first], &epilogue_.shift[first], Clamp(masks ? kIdentity : epilogue_.activation)};
  for (int64_t at = 0, count = int64_t(cells.in.size()); at < count; at += tile.rows) {
    tile.rows = std::min(format_->tile_rows, count - at);
    tile.in = &cells.in[at], tile.out = &cells.out[at], tile.steps = &cells.steps[at];
    if (!masks && !cells.residual.empty()) tile.residual = &cells.residual[at];
    if (!cells.centre.empty()) tile.centre = &cells.centre[at];
    format_->multiply(tile);
    finish(cells, at, tile.rows, channels, first);
  }
}

}  // namespace structdrop
