#include "kernel.h"

#include <cmath>

#include "words.h"

namespace structdrop {

extern "C" int sd_count_dropped(const Mask* mask, int64_t* counts, int64_t threads);

Blocks::Blocks(std::vector<int64_t> rows, const int64_t (&size)[3], const int64_t (&residues)[3], int64_t cells,
               int64_t threads)
    : rows_(std::move(rows)), size_{size[0], size[1], size[2]}, residues_{residues[0], residues[1], residues[2]} {
  const int64_t count = maps_ = int64_t(rows_.size()) * cells_of(residues);
  // Whole lines if they fit, and then about as many in depth as in height, for the smallest halo.
  parts_[2] = ceil_div(size[2], std::max<int64_t>(cells + cells / 4, 1));
  const int64_t lines = std::max<int64_t>((cells + size[2] / 2) / size[2], 1);
  const int64_t depth = std::max<int64_t>(int64_t(std::sqrt(lines)), lines / size[1]);
  parts_[0] = ceil_div(size[0], depth);
  parts_[1] = ceil_div(size[1], std::max<int64_t>(lines / ceil_div(size[0], parts_[0]), 1));
  count_ = count * cells_of(parts_);
  if (cells_of(parts_) > 1) return;
  count_ = ceil_div(count, std::max<int64_t>(cells / cells_of(size), 1));
  if (count_ > threads) count_ = std::min(count, round_up(count_, threads));
}

Blocks::Blocks(const std::vector<Box>& lines, int64_t cells, int64_t threads) {
  int64_t all = 0, done = 0;
  for (const Box& line : lines) all += line.extent[2];
  count_ = ceil_div(all, cells);
  if (count_ > 1) count_ = std::min(all, round_up(count_, threads));
  listed_.resize(count_);
  int64_t block = 0;
  for (Box rest : lines)
    while (rest.extent[2] > 0) {
      Box& box = listed_[block].emplace_back(rest);
      box.extent[2] = std::min(rest.extent[2], edge_of(block + 1, count_, all) - done);
      rest.start[2] += box.extent[2], rest.extent[2] -= box.extent[2], done += box.extent[2];
      block += done == edge_of(block + 1, count_, all);
    }
}

void Blocks::boxes(int64_t block, std::vector<Box>& boxes) const {
  if (!listed_.empty()) return void(boxes = listed_[block]);
  const int64_t each = cells_of(parts_);
  Box box{};
  for (int64_t axis = 2, rest = block % each; axis >= 0; rest /= parts_[axis--]) {
    box.start[axis] = edge_of(rest % parts_[axis], parts_[axis], size_[axis]);
    box.extent[axis] = edge_of(rest % parts_[axis] + 1, parts_[axis], size_[axis]) - box.start[axis];
  }
  boxes.clear();
  const int64_t first = each > 1 ? block / each : edge_of(block, count_, maps_);
  for (int64_t map = first, last = each > 1 ? first + 1 : edge_of(block + 1, count_, maps_); map < last; ++map) {
    int64_t rest = map;
    for (int axis = 2; axis >= 0; --axis)
      if (residues_[axis] > 1) box.residue[axis] = rest % residues_[axis], rest /= residues_[axis];
    box.row = rows_[rest], boxes.push_back(box);
  }
}

FoldedSteps::FoldedSteps(const Steps& steps, int64_t channels, const Pipeline& pipeline)
    : scale(channels + 4 * kLanes, 1), shift(scale.size(), 0), activation(steps.activation) {
  const auto value = [&](const Term& term, int64_t c) {
    return term.tensor == kAbsent ? float(term.number) : pipeline.tensors[term.tensor][c];
  };
  for (const Term* term = steps.terms; term < steps.terms + steps.term_count; ++term)
    for (int64_t c = 0; c < channels; ++c) {
      const float operand = value(*term, c);
      if (term->adds) shift[c] += operand;
      else scale[c] *= operand, shift[c] *= operand;
    }
  if (activation == kPrelu) slopes.resize(scale.size());
  for (int64_t c = 0; c < channels && activation == kPrelu; ++c) slopes[c] = value(steps.slope, c);
}

namespace {

template <class Cell>
SD_INLINE void activate_cells(const FoldedSteps& steps, Cell cell, int64_t count, int64_t first, int64_t last) {
  const int64_t length = last - first;
  for (int64_t n = 0; n < count && steps.activation == kPrelu; ++n)
    for (int64_t c = 0; c < length; c += kLanes) {
      const Floats x = load_some(cell(n) + c, length - c);
      store_some(cell(n) + c, x < 0 ? x * load<Floats>(&steps.slopes[first + c]) : x, length - c);
    }
  with_vector_activation(steps.activation, [&](auto activate) SD_LAMBDA {
    Unrolled x;
    const int64_t whole = length / (kUnroll * kLanes) * (kUnroll * kLanes);
    for (int64_t n = 0; n < count; ++n)
      for (float *at = cell(n), *const stop = at + whole; at < stop; at += kUnroll * kLanes) {
        SD_EACH(x[i] = load<Floats>(at + i * kLanes));
        activate(x);
        SD_EACH(store(at + i * kLanes, x[i]));
      }
    // What is left of each cell is unrolled with the next cells' rests. The last one may stand in for missing ones.
    for (int64_t c = whole; c < length; c += kLanes)
      for (int64_t n = 0; n < count; n += kUnroll) {
        float* at[kUnroll];
        SD_EACH(x[i] = load_some(at[i] = cell(std::min(n + i, count - 1)) + c, length - c));
        activate(x);
        SD_EACH(store_some(at[i], x[i], length - c));
      }
  });
}

}  // namespace

void FoldedSteps::activate(float* cells, int64_t pitch, int64_t count, int64_t first, int64_t last) const {
  if (pitch == last - first && activation != kPrelu) first = 0, last = pitch * count, count = 1;  // one long run
  activate_cells(*this, [=](int64_t i) SD_LAMBDA { return cells + i * pitch; }, count, first, last);
}

void FoldedSteps::activate(float* const* cells, int64_t shift, int64_t count, int64_t first, int64_t last) const {
  activate_cells(*this, [=](int64_t i) SD_LAMBDA { return cells[i] + shift; }, count, first, last);
}

Kernel::Kernel(const Layer& layer, const Pipeline& pipeline)
    : layer_(layer),
      pipeline_(pipeline),
      prologue_(layer.prologue, layer.in_channels, pipeline),
      epilogue_(layer.epilogue, layer.out_channels, pipeline) {
  for (int a = 0; a < 3; ++a) {
    // Under a wide dilation, a depthwise layer would spend its time on starting maps of a cell or two.
    const bool splinters = layer.kind == Layer::kDepthwise && layer.out[a] < 3 * layer.dilation[a];
    spread_[a] = layer.stride[a] == 1 && layer.taps[a] > 1 && !layer.transposed && !splinters ? layer.dilation[a] : 1;
    residues_[a] = std::min(spread_[a], layer.out[a]);
  }
  if (layer.mask) mask_ = bound(*layer.mask);
  if (layer.mask && layer.counted_eps >= 0) {
    std::vector<int64_t> counts(mask_.samples);
    if (sd_count_dropped(&mask_, counts.data(), 1) != kOk) throw std::bad_alloc();
    const double cells = double(mask_.examples) * mask_.channels * mask_.cells();
    for (const int64_t dropped : counts) {
      const double kept = cells - double(dropped) * (mask_.channels / mask_.drawn_channels());
      mask_scales_.push_back(kept > 0 ? cells / (kept + layer.counted_eps) : 0);
    }
    mask_.scales = mask_scales_.data();
  }
  for (const Mask* rows : {layer.row_mask, layer.live}) {
    if (!rows) continue;
    const uint32_t* const words = dropped_words(bound(*rows).flattened(), {0, layer.rows, 0, 1, {0, 0, 0}, {1, 1, 1}});
    row_states_.resize(layer.rows, kComputed);
    for (int64_t row = 0; row < layer.rows; ++row)
      if (words[row] & 1) row_states_[row] = rows == layer.live ? kUnneeded : kDropped;
  }
  for (const Mask* late : {layer.row_mask, layer.out_token_mask})
    for (size_t c = 0; late && c < epilogue_.scale.size(); ++c)
      epilogue_.scale[c] *= float(late->scale), epilogue_.shift[c] *= float(late->scale);
}

Mask Kernel::bound(const Mask& mask) const {
  Mask copy = mask;
  copy.state = pipeline_.state, copy.offsets = pipeline_.offsets;
  return copy;
}

int64_t Kernel::run(const Group& group, int64_t threads) const {
  std::vector<int64_t> computed, dropped;
  for (int64_t row = group.first; row < group.first + group.count; ++row) {
    const RowState state = row_states_.empty() ? kComputed : row_states_[row];
    if (state != kUnneeded) (state == kComputed ? computed : dropped).push_back(row);
  }
  if (in_pieces(int64_t(dropped.size()), threads, [&](int64_t at) { write_dropped(group, dropped[at]); }) < 0)
    return -1;
  if (computed.empty()) return 0;
  thread_local Scratch<uint32_t> in_scratch, out_scratch;
  const Layer& l = layer_;
  Group drawn = group;
  if (l.token_mask) drawn.in_words = draw_tokens(*l.token_mask, l.in_channels, group, computed, threads, in_scratch);
  if (l.out_token_mask)
    drawn.out_words = draw_tokens(*l.out_token_mask, l.out_channels, group, computed, threads, out_scratch);
  return compute(drawn, std::move(computed), threads);
}

// A word serves 32 tokens, which several blocks may share. So all are drawn first: a bit for each value of the map.
TokenWords Kernel::draw_tokens(const Mask& given, int64_t channels, const Group& group,
                               const std::vector<int64_t>& rows, int64_t threads, Scratch<uint32_t>& scratch) const {
  const Mask mask = bound(given).flattened();
  const int64_t each = given.cells(), groups = ceil_div(mask.channels, 32), cells = each / channels;
  uint32_t* const words = scratch.get(group.count * groups * each + kLanes);
  const auto draw = [&](int64_t item) {
    const int64_t row = rows[item / groups], at = item % groups;
    const Span span = span_of(layer_.span, group, row, mask.channels * cells);
    if (span.last <= 32 * at * cells || span.first >= 32 * (at + 1) * cells) return;
    const Window window{row, 1, mask.coupled ? 0 : at, 1, {}, {mask.size[0], mask.size[1], mask.size[2]}};
    const uint32_t* const from = dropped_words(mask, window);
    uint32_t* const to = words + ((row - group.first) * groups + at) * each;
    given.whole_map() ? std::fill_n(to, each, *from) : std::copy_n(from, each, to);
  };
  if (in_pieces(int64_t(rows.size()) * groups, threads, draw) < 0) throw std::bad_alloc();
  return {words, group.first, groups, cells, channels};
}

Span Kernel::span_of(const Place& span, const Group& group, int64_t row, int64_t count) const {
  const float* const ends = row_of(span, group, row, 2);
  const auto end = [&](float value) { return value > 0 ? int64_t(std::min<double>(value, count)) : 0; };
  return ends ? Span{end(ends[0]), std::max(end(ends[0]), end(ends[1]))} : Span{0, count};
}

Blocks Kernel::blocks_of(const Group& group, std::vector<int64_t> rows, const int64_t (&grid)[3], int64_t cells,
                         int64_t threads) const {
  if (!layer_.span.kind) return Blocks(std::move(rows), grid, residues_, cells, threads);
  std::vector<Box> lines;
  for (const int64_t row : rows) {
    const Span span = span_of(layer_.span, group, row, grid[2]);
    lines.push_back({row, {0, 0, span.first}, {1, 1, span.last - span.first}});
  }
  return Blocks(lines, cells, threads);
}

void Kernel::write_dropped(const Group& group, int64_t row) const {
  const int64_t cells = cells_of(layer_.out), channels = layer_.out_channels, size = cells * channels;
  float* const out = result(group, row);
  const float* const from = residual(group, row);
  const Clamp clamp(epilogue_.activation);
  for (int64_t i = 0; i < size; i += kLanes)
    store_some(out + i, from ? clamp(load_some(from + i, size - i)) : Floats{}, size - i);
  epilogue_.activate(out, channels, cells, 0, channels);
}

float* Kernel::row_of(const Place& place, const Group& group, int64_t row, int64_t floats) const {
  switch (place.kind) {
    case Place::kTensor: return pipeline_.tensors[place.at] + (row < place.rows ? row : row % place.rows) * floats;
    case Place::kArena: return pipeline_.arena + place.at + row * floats;
    case Place::kGroupArena: return group.arena + place.at * group.count + (row - group.first) * floats;
    default: return nullptr;
  }
}

float* Kernel::result(const Group& group, int64_t row) const {
  return row_of(layer_.result, group, row, cells_of(layer_.out) * layer_.out_channels);
}

const float* Kernel::residual(const Group& group, int64_t row) const {
  return row_of(layer_.residual, group, row, cells_of(layer_.out) * layer_.out_channels);
}

}  // namespace structdrop
