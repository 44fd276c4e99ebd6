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

void Blocks::boxes(int64_t block, std::vector<Box>& boxes) const {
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

void FoldedSteps::activate(float* const* cells, int64_t count, int64_t first, int64_t last) const {
  activate_cells(*this, [=](int64_t i) SD_LAMBDA { return cells[i]; }, count, first, last);
}

Kernel::Kernel(const Layer& layer, const Pipeline& pipeline)
    : layer_(layer),
      pipeline_(pipeline),
      prologue_(layer.prologue, layer.in_channels, pipeline),
      epilogue_(layer.epilogue, layer.out_channels, pipeline) {
  for (int a = 0; a < 3; ++a) {
    spread_[a] = layer.stride[a] == 1 && layer.taps[a] > 1 && !layer.transposed ? layer.dilation[a] : 1;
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
  for (size_t c = 0; layer.row_mask && c < epilogue_.scale.size(); ++c)
    epilogue_.scale[c] *= float(layer.row_mask->scale), epilogue_.shift[c] *= float(layer.row_mask->scale);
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
  return computed.empty() ? 0 : compute(group, std::move(computed), threads);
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
