#include "direct.h"

#include "weights.h"

namespace structdrop {
namespace {

constexpr int64_t kBlockFloats = 40 << 10, kSlabFloats = 32 << 10;  // of inputs and of weights: both stay in L2
constexpr int kMostFew = 4, kPlaneVectors = 4;                  // channels and vectors of `multiply_cells`
constexpr int kTallRows = 8;                                        // for a single vector of columns

// The depth of a product: runs of the same length at some offsets, or some steps of one run.
struct Depth {
  const int64_t* offsets;
  int64_t runs, length;
  const int32_t* kept;  // or null
  int64_t kept_count;
};

struct Tile {
  const float* const* in;
  float* const* out;
  const float* const* residual;  // or null
  int64_t in_shift, out_shift;   // added to each of those
};

// out = clamp(in * panel + shift + residual), for `count` panels that lie `panel_step` apart. The last vector of the
// last one has only `lanes`.
template <int kRows, int kVectors>
void multiply_tile(const Tile& tile, const Depth& depth, const float* panels, int64_t panel_step, int64_t count,
                   int64_t lanes, const float* shift, const Clamp& clamp) {
  constexpr int kWidth = kVectors * kLanes;
  for (int64_t at = tile.out_shift; count--; at += kWidth, shift += kWidth, panels += panel_step) {
    Sums<kRows, kVectors> sums;
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j) sums.values[i][j] = load<Floats>(shift + j * kLanes);
      for (int line = 0; line < kWidth; line += 16) {
        __builtin_prefetch(beyond(tile.out[i], at + line), 1);
        if (tile.residual) prefetch(tile.residual[i], at + line);
      }
    }
    const float* panel = panels;
    for (int64_t run = 0; run < depth.runs; ++run) {
      const float* rows[kRows];
      SD_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = tile.in[i] + tile.in_shift + depth.offsets[run];
      if (depth.kept) {
        const int32_t *step = depth.kept, *const end = step + depth.kept_count;
        const auto add = [&](int64_t k)
                             SD_LAMBDA { sums.add([&](int i) SD_LAMBDA { return rows[i][k]; }, panel + k * kWidth); };
        for (; step + 4 <= end; step += 4) add(step[0]), add(step[1]), add(step[2]), add(step[3]);
        for (; step < end; ++step) add(*step);
        continue;
      }
      int64_t k = 0;
      for (const int64_t end = depth.length - 3; k < end; k += 4) {
        asm("" : "+r"(k));  // or GCC gives each of the loads below its own offset, and spills those
        SD_UNROLL
        for (int u = 0; u < 4; ++u, panel += kWidth) sums.add([&](int i) SD_LAMBDA { return rows[i][k + u]; }, panel);
      }
      for (; k < depth.length; ++k, panel += kWidth) sums.add([&](int i) SD_LAMBDA { return rows[i][k]; }, panel);
    }
    const auto write = [&](auto partial, auto plain) SD_LAMBDA {
      SD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        SD_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const int64_t n = partial() && j == kVectors - 1 ? lanes : kLanes;
          Floats v = sums.values[i][j];
          if (!plain() && tile.residual) v += load_some(tile.residual[i] + at + j * kLanes, n);
          store_some(tile.out[i] + at + j * kLanes, plain() ? v : clamp(v), n);
        }
      }
    };
    if (!count && lanes < kLanes) return write(std::true_type{}, std::false_type{});
    tile.residual || clamp.floor == 0 ? write(std::false_type{}, std::false_type{})
                                      : write(std::false_type{}, std::true_type{});
  }
}

// The other way round, for a few output channels: the lanes are neighbouring cells of an input that lies in planes.
// Returns (kChannels, kVectors * kLanes) in `sums`.
template <int kChannels, int kVectors>
__attribute__((noinline)) void multiply_cells(const float* in, const std::vector<int64_t>& offsets,
                                              const float* weights, float* out) {
  Sums<kChannels, kVectors> sums;
  for (const int64_t offset : offsets) {
    if constexpr (kChannels > kVectors) {
      sums.add([&](int n) SD_LAMBDA { return weights[n]; }, in + offset);
    } else {  // the registers hold the fewer of the two operands
      Floats factors[kChannels];
      SD_UNROLL
      for (int n = 0; n < kChannels; ++n) factors[n] = splat<Floats>(weights[n]);
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Floats cells = load<Floats>(in + offset + j * kLanes);
        SD_UNROLL
        for (int n = 0; n < kChannels; ++n) add_product(sums.values[n][j], factors[n], cells);
      }
    }
    weights += kLanes;
  }
  sums.write({out, kPlaneVectors * kLanes});
}

thread_local Scratch<float> stage_scratch, panel_scratch, plane_scratch;

}  // namespace

Direct::Direct(const Layer& layer, const Pipeline& pipeline, bool packs_ahead, const Format* format)
    : Kernel(layer, pipeline),
      in_(layer.in_channels / layer.groups),
      out_(layer.out_channels / layer.groups),
      columns_(round_up(out_, kLanes)),
      depth_(in_ * cells_of(layer.taps)),
      packs_ahead_(packs_ahead),
      format_(format),
      per_word_(format ? format->per_word : 1),
      exact_(format ? std::make_unique<Direct>(layer, pipeline, false) : nullptr) {
  // Along each axis, for each phase: its taps, and where each reads. Taps that read from left to right make long runs.
  std::vector<std::vector<std::pair<int64_t, int64_t>>> taps[3];
  bool within = true;
  for (int a = 0; a < 3; ++a) {
    out_step_[a] = layer.transposed ? layer.stride[a] : 1, in_step_[a] = layer.transposed ? 1 : layer.stride[a];
    grid_[a] = ceil_div(layer.out[a], out_step_[a] * spread_[a]);
    taps[a].resize(out_step_[a]);
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (int64_t n = 0; n < layer.taps[a]; ++n) {
      const int64_t tap = layer.transposed ? layer.taps[a] - 1 - n : n,
                    reach = tap * layer.dilation[a] - layer.padding[a];
      const int64_t phase = (reach % out_step_[a] + out_step_[a]) % out_step_[a];
      const int64_t offset = layer.transposed ? (phase - reach) / out_step_[a] : reach;
      taps[a][phase].push_back({tap, offset});
      low = std::min(low, offset), high = std::max(high, offset);
    }
    lowest_[a] = low, reach_[a] = (high - low) / spread_[a] + 1;
    within &= spread_[a] == 1 && low >= 0 && (grid_[a] - 1) * in_step_[a] + high < layer.in[a];
  }
  int64_t depth = 0;
  const auto words = [&] { return depth / per_word_ + (format ? kPanelHeader * int64_t(phases_.size()) : 0); };
  for (int64_t z = 0; z < out_step_[0]; ++z)
    for (int64_t y = 0; y < out_step_[1]; ++y)
      for (int64_t x = 0; x < out_step_[2]; ++x) {
        Phase& phase = phases_.emplace_back(Phase{{z, y, x}, {}, {}, depth, words()});
        for (const auto& [kz, oz] : taps[0][z])
          for (const auto& [ky, oy] : taps[1][y])
            for (const auto& [kx, ox] : taps[2][x]) {
              phase.taps.push_back((kz * layer.taps[1] + ky) * layer.taps[2] + kx), depth += in_;
              const int64_t offsets[] = {oz, oy, ox};
              for (int a = 0; a < 3; ++a) phase.offsets.push_back((offsets[a] - lowest_[a]) / spread_[a]);
            }
      }
  column_words_ = words();
  by_planes_ = !format && layer.out_channels <= std::min(kMostFew, kLanes - 1) && layer.groups == 1 &&
               in_step_[2] == 1 && grid_[2] >= 2 * kLanes && depth_ > in_ && !layer.feeds_next;
  staged_ = format || by_planes_ ||
            !(within && only_drops_channels() && (!layer.mask || (depth_ == in_ && layer.groups == 1)));
}

void Direct::pack(int64_t piece) const {
  const int64_t panels = ceil_div(columns_, kPanel), channel_group = piece / panels, column = piece % panels * kPanel;
  pack_panel(channel_group, column, packed_ + (channel_group * columns_ + column) * column_words_);
}

void Direct::pack_panel(int64_t channel_group, int64_t column, float* panel) const {
  if (!format_) return pack_floats(channel_group, column, panel);
  thread_local Scratch<float> scratch;
  const int64_t width = std::min<int64_t>(kPanel, columns_ - column);
  float* const floats = scratch.get(depth_ * width);
  pack_floats(channel_group, column, floats);
  for (const Phase& phase : phases_)
    format_->pack(floats + phase.depth_before * width, int64_t(phase.taps.size()), in_, width,
                  panel + phase.words_before * width);
}

// As (phases, taps, channels, columns), with the epilogue's scale in it.
void Direct::pack_floats(int64_t channel_group, int64_t column, float* panel) const {
  const Layer& l = layer_;
  const int64_t width = std::min<int64_t>(kPanel, columns_ - column), channel = channel_group * out_ + column;
  const float* const weights = pipeline_.tensors[l.weight] + column * l.out_step +
                               channel_group * (l.transposed ? in_ * l.in_step : out_ * l.out_step);
  const Taps taps = gather_taps({weights, l.out_step, l.in_step, l.tap_step}, std::min(width, out_ - column), in_,
                                cells_of(l.taps), width, depth_ == in_ ? panel : nullptr);
  const float gain = !staged_ && l.mask ? float(mask_.scale) : 1;
  Words size{};
  for (const Phase& phase : phases_)
    for (const int64_t tap : phase.taps) {
      const float* from = taps.data + tap * taps.tap_step;
      for (int64_t c = 0; c < in_; ++c, from += taps.in_step)
        for (int64_t j = 0; j < width; j += kLanes, panel += kLanes) {
          const Floats weight = load<Floats>(from + j) * (load<Floats>(&epilogue_.scale[channel + j]) * gain);
          store(panel, weight), size = larger(size, magnitude(weight));
        }
    }
  if (largest_lane(size) >= (format_ ? kLargeBits : kInfiniteBits)) tame_ = false;
}

int64_t Direct::compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const {
  const int64_t all = int64_t(rows.size()) * cells_of(grid_) * cells_of(residues_);
  int64_t slab = std::min(columns_, std::max<int64_t>(kSlabFloats / column_words_ / kPanel, 1) * kPanel);
  int64_t cells = std::clamp<int64_t>(kBlockFloats / (layer_.in_channels * cells_of(in_step_)), 48, 768);
  if (by_planes_) cells = std::clamp<int64_t>(kBlockFloats / 2 / layer_.in_channels, 512, 4096);
  if (!packs_ahead_) cells = std::max<int64_t>(cells, std::min<int64_t>((2 << 20) / layer_.in_channels, 768));
  if (packs_ahead_ && threads > 1) cells = std::clamp<int64_t>(all / (4 * threads), 48, cells);
  const Blocks blocks = blocks_of(group, std::move(rows), grid_, cells, threads);
  if (!blocks.count()) return 0;
  const int64_t wanted = threads > 1 && blocks.count() < 2 * threads ? ceil_div(2 * threads, blocks.count()) : 1;
  slab = std::min(slab, round_up(ceil_div(layer_.groups * columns_, wanted), kPanel));
  const int64_t slabs = layer_.groups * ceil_div(columns_, slab), splits = std::min(slabs, wanted);
  return in_pieces(blocks.count() * splits, threads, [&](int64_t piece) {
    thread_local std::vector<Box> boxes;
    blocks.boxes(piece / splits, boxes);
    run_boxes(group, boxes, edge_of(piece % splits, splits, slabs), edge_of(piece % splits + 1, splits, slabs), slab);
  });
}

void Direct::compute_boxes(const Group& group, const std::vector<Box>& boxes, int64_t first, int64_t last) const {
  run_boxes(group, boxes, first / kPanel, ceil_div(last, kPanel), kPanel);
}

void Direct::list_kept(Cells& cells, int64_t row) const {
  if (staged_ || !layer_.mask) return;
  cells.run_ends.push_back(int64_t(cells.in.size()));
  cells.kept.resize(cells.run_ends.size() * in_);
  cells.kept_counts.push_back(kept_channels(row, &cells.kept[cells.kept.size() - in_]));
}

// The boxes are of the grid. They have one extent, or else they are lines and the layer has one tap.
void Direct::run_boxes(const Group& group, const std::vector<Box>& boxes, int64_t first_slab, int64_t last_slab,
                       int64_t slab) const {
  const Layer& l = layer_;
  const int64_t channels = l.in_channels / per_word_, run = in_ / per_word_, out_channels = l.out_channels;  // in words
  // Where the inputs lie: in the stage, which skips what no tap reads, or else in the source.
  Stage stage{boxes[0], {1, 1, 1}, 0, l.in_channels, nullptr, l.in_channels};
  int64_t strides[3], cell_steps[3];
  for (int64_t a = 2, stride = channels; a >= 0; --a) {
    const int64_t skip = staged_ && reach_[a] == 1 ? in_step_[a] : 1;
    stage.step[a] = skip * spread_[a];
    stage.box.extent[a] = (boxes[0].extent[a] - 1) * (in_step_[a] / skip) + reach_[a];
    strides[a] = stride, cell_steps[a] = in_step_[a] / skip * stride;
    stride *= staged_ ? stage.box.extent[a] : l.in[a];
  }
  int64_t staged_cells = 0;
  for (const Box& box : boxes) staged_cells += l.span.kind ? box.cells() : stage.box.cells();
  float* const stages = stage.data = staged_ ? stage_scratch.get(staged_cells * channels + kLanes) : nullptr;

  thread_local std::vector<Cells> by_phase;
  if (by_phase.size() < phases_.size()) by_phase.resize(phases_.size());
  for (size_t p = 0; p < phases_.size(); ++p) {
    Cells& cells = by_phase[p];
    cells.clear();
    const std::vector<int64_t>& offsets = phases_[p].offsets;
    for (size_t t = 0; t < offsets.size(); t += 3)
      cells.offsets.push_back(offsets[t] * strides[0] + offsets[t + 1] * strides[1] + offsets[t + 2] * strides[2]);
    // Taps that follow one another in memory are one run.
    size_t joined = 1;
    const std::vector<int64_t>& o = cells.offsets;
    while (joined < o.size() && o[joined] == o[0] + int64_t(joined) * run) ++joined;
    for (size_t t = 0; t < o.size(); ++t)
      if (o.size() % joined || o[t] != o[t / joined * joined] + int64_t(t % joined) * run) joined = 1;
    for (size_t t = 0; t < o.size() / joined; ++t) cells.offsets[t] = o[t * joined];
    cells.offsets.resize(o.size() / joined), cells.length = int64_t(joined) * run;
  }
  for (size_t b = 0; b < boxes.size(); ++b) {
    const Box& box = boxes[b];
    const float* in = staged_ ? stage.data : row_of(l.inputs->place, group, box.row, cells_of(l.in) * channels);
    stage.box.row = box.row;
    if (l.span.kind) stage.box.extent[2] = box.extent[2];
    for (int a = 0; a < 3; ++a) {
      stage.box.start[a] = box.start[a] * in_step_[a] * spread_[a] + box.residue[a] + lowest_[a];
      if (!staged_) in += stage.box.start[a] * strides[a];
    }
    thread_local std::vector<float> steps;
    if (format_ && !round_stage(group, stage, steps))
      return exact_->run_boxes(group, boxes, first_slab, last_slab, slab);
    if (staged_ && !format_) fill(group, stage);
    if (staged_) stage.data += stage.box.cells() * channels;
    const float* const centre = row_of(l.centre_product, group, box.row, cells_of(l.out) * out_channels);
    float* const out = result(group, box.row);
    const float* const added = residual(group, box.row);
    for (size_t p = 0; p < phases_.size(); ++p) {
      Box part = box;  // of the output, where this phase may have one cell fewer than the grid
      int64_t step[3];
      for (int a = 0; a < 3; ++a) {
        step[a] = out_step_[a] * spread_[a];
        part.start[a] = box.start[a] * step[a] + box.residue[a] + phases_[p].start[a];
        part.extent[a] = std::min(box.extent[a], ceil_div(l.out[a] - part.start[a], step[a]));
      }
      if (part.extent[2] > 0)
        each_line(part, [&](int64_t z, int64_t y) {
          const int64_t line = (part.start[0] + z * step[0]) * l.out[1] + part.start[1] + y * step[1];
          const int64_t at = (line * l.out[2] + part.start[2]) * out_channels;
          by_phase[p].add_line(in + z * cell_steps[0] + y * cell_steps[1], cell_steps[2], out + at,
                               added ? added + at : nullptr, step[2] * out_channels, part.extent[2]);
          for (int64_t x = 0; l.out_token_mask && x < part.extent[2]; ++x)
            by_phase[p].bits.push_back(group.out_words.at(box.row, line * l.out[2] + part.start[2] + x));
          for (int64_t x = 0; format_ && x < part.extent[2]; ++x) {
            by_phase[p].steps.push_back(steps[(z * stage.box.extent[1] + y) * stage.box.extent[2] + x]);
            if (centre) by_phase[p].centre.push_back(centre + at + x * step[2] * out_channels);
          }
        });
      list_kept(by_phase[p], box.row);
    }
  }

  if (by_planes_) {
    const int64_t count = staged_cells, plane = odd_lines(count + kLanes);
    float* const planes = plane_scratch.get(channels * plane);
    transpose_rows({stages, channels}, 1, count, channels, planes, round_up(count, kLanes) + kLanes, plane);
    float* const panel = packs_ahead_ ? packed_ : panel_scratch.get(kLanes * depth_);
    if (!packs_ahead_) pack_panel(0, 0, panel);
    for (size_t p = 0; p < phases_.size(); ++p)
      multiply_planes(by_phase[p], stages, planes, plane, panel + phases_[p].depth_before * kLanes);
    return;
  }
  const int64_t group_slabs = ceil_div(columns_, slab);
  for (int64_t s = first_slab; s < last_slab; ++s) {
    const int64_t channel_group = s / group_slabs, first = s % group_slabs * slab, last = std::min(first + slab, out_);
    float* const panels = packs_ahead_ ? packed_ + (channel_group * columns_ + first) * column_words_
                                       : panel_scratch.get(slab * column_words_);
    for (int64_t column = first; column < last && !packs_ahead_; column += kPanel)
      pack_panel(channel_group, column, panels + (column - first) * column_words_);
    if (format_ && !tame_) return exact_->run_boxes(group, boxes, s, last_slab, slab);
    for (size_t p = 0; p < phases_.size(); ++p)
      format_ ? multiply_narrow(by_phase[p], phases_[p], panels, {first, last})
              : multiply(by_phase[p], phases_[p], panels, channel_group, first, last, channel_group * out_ + first);
  }
}

// It has one tap, reads its source where it lies, and has been packed ahead.
void Direct::feed(const Group& group, const Stage& stage) const {
  const Layer& l = layer_;
  const Box part = inside(stage);
  const float* const in = row_of(l.inputs->place, group, part.row, cells_of(l.in) * in_);
  thread_local Cells cells;
  cells.clear(), cells.offsets.push_back(0), cells.length = in_;
  each_line(part, [&](int64_t z, int64_t y) {
    z += part.start[0], y += part.start[1];
    const int64_t line = (stage.box.start[0] + z) * l.in[1] + stage.box.start[1] + y;
    cells.add_line(in + (line * l.in[2] + stage.box.start[2] + part.start[2]) * in_, in_,
                   stage.cell(z, y, part.start[2]), nullptr, stage.pitch, part.extent[2]);
  });
  list_kept(cells, part.row);
  multiply(cells, phases_[0], packed_ + stage.first * depth_, 0, stage.first, stage.last, 0);
}

// `shift` plus the products that a list of kept channels leaves out: 0, or NaN where a weight is not finite.
__attribute__((noinline))
const float* Direct::with_skipped(const float* shift, const float* panels, int64_t columns, const int32_t* kept,
                                  int64_t count) const {
  thread_local std::vector<float> sums;
  sums.assign(shift, shift + columns);
  for (int32_t c = 0; c < in_; ++c)
    for (int64_t j = 0; j < columns && !std::binary_search(kept, kept + count, c); ++j) {
      const int64_t first = j / kPanel * kPanel, width = std::min<int64_t>(kPanel, columns - first);
      sums[j] += 0 * panels[first * depth_ + c * width + j - first];
    }
  return sums.data();
}

void Direct::multiply(const Cells& cells, const Phase& phase, const float* panels, int64_t channel_group, int64_t first,
                      int64_t last, int64_t out_shift) const {
  // Whole panels, and then one of fewer vectors.
  const int64_t vectors = ceil_div(last - first, kLanes), whole = vectors / kKernelVectors,
                rest = vectors % kKernelVectors;
  const int64_t lanes = last - first - (vectors - 1) * kLanes, channel = channel_group * out_ + first;
  const int64_t most_rows = vectors == 1 ? kTallRows : kKernelRows;
  const bool masks = layer_.out_token_mask;  // which comes between the product and the residual
  const Clamp clamp(masks ? kIdentity : epilogue_.activation);
  Depth depth{cells.offsets.data(), int64_t(cells.offsets.size()), cells.length, nullptr, 0};
  for (size_t run = 0; run < std::max<size_t>(cells.run_ends.size(), 1); ++run) {
    const int64_t start = run ? cells.run_ends[run - 1] : 0;
    const int64_t count = (cells.run_ends.empty() ? int64_t(cells.in.size()) : cells.run_ends[run]) - start;
    if (!cells.run_ends.empty() && cells.kept_counts[run] < in_)
      depth.kept = &cells.kept[run * in_], depth.kept_count = cells.kept_counts[run];
    const float* shift = &epilogue_.shift[channel];
    if (depth.kept && !tame_) shift = with_skipped(shift, panels, vectors * kLanes, depth.kept, depth.kept_count);
    for (int64_t at = start, left = count, tiles = ceil_div(count, most_rows); left; --tiles) {
      const int64_t height =
          left > 6 * most_rows ? most_rows : ceil_div(left, tiles);  // the last ones are equally high
      const Tile tile{&cells.in[at], &cells.out[at], masks || cells.residual.empty() ? nullptr : &cells.residual[at],
                      channel_group * in_, out_shift};
      if (vectors == 1) {
        with_count<kTallRows>(height, [&](auto rows) SD_LAMBDA {
          multiply_tile<rows(), 1>(tile, depth, panels + phase.depth_before * kLanes, 0, 1, lanes, shift, clamp);
        });
      } else {
        with_count<kKernelRows>(height, [&](auto rows) SD_LAMBDA {
          multiply_tile<rows(), kKernelVectors>(tile, depth, panels + phase.depth_before * kPanel, depth_ * kPanel,
                                                whole, rest ? kLanes : lanes, shift, clamp);
          if (!rest) return;
          Tile tail = tile;
          tail.out_shift += whole * kPanel;
          with_count<kKernelVectors - 1>(rest, [&](auto width) SD_LAMBDA {
            const float* const panel = panels + whole * kPanel * depth_ + phase.depth_before * width() * kLanes;
            multiply_tile<decltype(rows)::value, width()>(tail, depth, panel, 0, 1, lanes, shift + whole * kPanel,
                                                          clamp);
          });
        });
      }
      finish(cells, at, height, {channel, channel + last - first}, out_shift);
      at += height, left -= height;
    }
    depth.kept = nullptr;
  }
}

// What the epilogue does outside the registers, for `count` cells from `at` on, whose `channels` lie at `out_shift`.
void Direct::finish(const Cells& cells, int64_t at, int64_t count, Span channels, int64_t out_shift) const {
  if (layer_.out_token_mask) {
    const int64_t length = channels.last - channels.first;
    const Clamp clamp(epilogue_.activation);
    for (int64_t i = at; i < at + count; ++i) {
      float* const out = cells.out[i] + out_shift;
      const float* const added = cells.residual.empty() ? nullptr : cells.residual[i] + out_shift;
      for (int64_t c = 0; c < length; c += kLanes) {
        const Floats v = cells.bits[i].drop(load_some(out + c, length - c), channels.first + c);
        store_some(out + c, clamp(added ? v + load_some(added + c, length - c) : v), length - c);
      }
    }
  }
  if (!Clamp::covers(epilogue_.activation))
    epilogue_.activate(&cells.out[at], out_shift, count, channels.first, channels.last);
}

// `planes` is the transpose of the `stages` that the cells point into.
void Direct::multiply_planes(const Cells& cells, const float* stages, const float* planes, int64_t plane,
                             const float* weights) const {
  thread_local std::vector<int64_t> offsets;
  offsets.clear();
  for (const int64_t run : cells.offsets)
    for (int64_t cell = run / in_; cell < (run + cells.length) / in_; ++cell)
      for (int64_t c = 0; c < in_; ++c) offsets.push_back(c * plane + cell);
  const Clamp clamp(epilogue_.activation);
  const float* const shifts = epilogue_.shift.data();
  int64_t at = 0;
  for (const int64_t end : cells.line_ends)
    with_count<kMostFew>(out_, [&](auto channels) SD_LAMBDA {
      constexpr int kChannels = decltype(channels)::value, kMost = kChannels < 4 || kLanes > 8 ? kPlaneVectors : 3;
      for (const float* in = planes + (cells.in[at] - stages) / in_; at < end;) {
        const int64_t count = std::min<int64_t>(end - at, kMost * kLanes);
        alignas(64) float sums[kChannels][kPlaneVectors * kLanes];
        with_count<kMost>(ceil_div(count, kLanes), [&](auto vectors) SD_LAMBDA {
          multiply_cells<kChannels, vectors()>(in, offsets, weights, sums[0]);
        });
        const int64_t step = count > 1 ? cells.out[at + 1] - cells.out[at] : 0;
        float* const out = cells.out[at];
        for (int n = 0; n < kChannels; ++n) {
          if (const float* const added = cells.residual.empty() ? nullptr : cells.residual[at] + n)
            for (int64_t i = 0; i < count; ++i) sums[n][i] += added[i * step];
          for (int64_t i = 0; i < count; i += kLanes) store(&sums[n][i], clamp(load<Floats>(&sums[n][i]) + shifts[n]));
        }
        for (int64_t i = 0; i < count; ++i) {
          SD_UNROLL
          for (int n = 0; n < kChannels; ++n) out[i * step + n] = sums[n][i];
        }
        at += count, in += count;
      }
    });
  if (!Clamp::covers(epilogue_.activation)) epilogue_.activate(cells.out.data(), 0, at, 0, out_);
}

std::unique_ptr<Kernel> make_direct(const Layer& layer, const Pipeline& pipeline) {
  // Weights that one block of cells uses once are best packed where they are used, in the cache.
  const Format* const format = format_of(layer.compute);
  const int64_t floats = round_up(layer.out_channels / layer.groups, kLanes) * layer.in_channels *
                         cells_of(layer.taps) / (format ? format->per_word : 1);
  const bool few = layer.rows * cells_of(layer.out) <= 256 && floats > kSlabFloats;
  return std::make_unique<Direct>(layer, pipeline, layer.feeds_next || !(few || floats > kMostPackedFloats), format);
}

}  // namespace structdrop
