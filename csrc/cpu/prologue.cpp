// A layer's prologue: reads a box of its inputs into a stage, through the norm, the activation, the gate and the mask.
#include <cmath>

#include "between.h"
#include "kernel.h"
#include "words.h"

namespace structdrop {
namespace {

// What a pass does to each vector. Its vectors and words start at the stage's first channel.
struct Pass {
  const float *scale, *shift, *slopes;  // with a scale comes the clamp, or else the slopes
  Clamp clamp;
  const float* gains;      // of the gate and the mask
  const uint32_t* kept;    // all ones, or 0 for a dropped channel. A gain of 0 would keep a NaN, and a drop does not.
  int64_t first_bit;       // of the first channel, in its word
  int64_t group_words;     // between the words of two groups of 32 channels
  int64_t channels;
  const struct Repeats* repeats;  // or null
};

enum Front { kNoFront, kClamped, kSloped };
enum Back { kNoBack, kGained, kMasked };

// Of a few channels, in dense lines: kLanes cells are whole vectors, whose lanes repeat the channels.
struct Repeats {
  Words cell[kLanes], bit[kLanes], kept[kLanes];
  Floats scale[kLanes], shift[kLanes], slope[kLanes], gain[kLanes];

  void take(const Pass& pass) {
    for (int64_t at = 0, n = 0, c = 0; at < pass.channels * kLanes;
         ++at, c = c + 1 < pass.channels ? c + 1 : (++n, 0)) {
      const int64_t v = at / kLanes, i = at % kLanes;
      cell[v][i] = uint32_t(n), bit[v][i] = 1u << c, kept[v][i] = pass.kept[c];
      scale[v][i] = pass.scale[c], shift[v][i] = pass.shift[c], gain[v][i] = pass.gains[c],
      slope[v][i] = pass.slopes ? pass.slopes[c] : 0;
    }
  }
};

// `words` has one for each cell, `word_step` apart. If there is `room`, the last vector is filled up with zeros.
template <Front kFront, Back kBack>
void pass_line(const Pass pass, const float* from, int64_t from_pitch, float* to, int64_t pitch, int64_t count,
               const uint32_t* words, int64_t word_step) {
  const int64_t whole = pass.channels / kLanes * kLanes, rest = pass.channels - whole;
  const bool room = pitch >= whole + kLanes;
  const Words outside = (Words)(lane_bits<kLanes>(0) >= 1u << rest);
  int64_t i = 0;
  for (; pass.repeats && from_pitch == pitch && word_step == 1 && i + kLanes <= count; i += kLanes)
    for (int64_t n = 0; n < rest; ++n, from += kLanes, to += kLanes) {
      const Repeats& r = *pass.repeats;
      Floats v = load<Floats>(from);
      if (kFront != kNoFront) v = v * r.scale[n] + r.shift[n];
      if (kFront == kClamped) v = pass.clamp(v);
      if (kFront == kSloped) v = v < 0 ? v * r.slope[n] : v;
      if (kBack != kNoBack) v = (Floats)((Words)(v * r.gain[n]) & r.kept[n]);
      store(to, kBack == kMasked ? zero_where<kLanes>(permuted(load<Words>(words + i), r.cell[n]) & r.bit[n], v) : v);
    }
  for (; i < count; ++i, from += from_pitch, to += pitch) {
    const auto through = [&](Floats v, int64_t c) SD_LAMBDA {
      if (kFront != kNoFront) v = v * load<Floats>(pass.scale + c) + load<Floats>(pass.shift + c);
      if (kFront == kClamped) v = pass.clamp(v);
      if (kFront == kSloped) v = v < 0 ? v * load<Floats>(pass.slopes + c) : v;
      if (kBack == kNoBack) return v;
      v *= load<Floats>(pass.gains + c);
      if (kBack == kGained) return (Floats)((Words)v & load<Words>(pass.kept + c));
      const int64_t bit = pass.first_bit + c;
      const uint32_t word = words[(bit >> 5) * pass.group_words + i * word_step] >> (bit & 31);
      return zero_where<kLanes>(splat<Words>(word) & lane_bits<kLanes>(0), v);
    };
    for (int64_t c = 0; c < whole; c += kLanes) store(to + c, through(load<Floats>(from + c), c));
    if (!rest) continue;
    const Floats last = through(load_some(from + whole, rest), whole);
    room ? store(to + whole, zero_where<kLanes>(outside, last)) : store_some(to + whole, last, rest);
  }
}

using PassLine = decltype(&pass_line<kNoFront, kNoBack>);
constexpr PassLine kPasses[3][3] = {
    {pass_line<kNoFront, kNoBack>, pass_line<kNoFront, kGained>, pass_line<kNoFront, kMasked>},
    {pass_line<kClamped, kNoBack>, pass_line<kClamped, kGained>, pass_line<kClamped, kMasked>},
    {pass_line<kSloped, kNoBack>, pass_line<kSloped, kGained>, pass_line<kSloped, kMasked>},
};

// The `wanted` channels of a cell that has `channels`, less their mean and over their deviation.
void normalise(const float* cell, int64_t channels, float eps, Span wanted, float* to) {
  const auto [first, last] = wanted;
  const auto mean_of = [&](auto term) SD_LAMBDA {
    Floats sums[2] = {};
    int64_t c = 0;
    for (; c + 2 * kLanes <= channels; c += 2 * kLanes)
      sums[0] += term(load<Floats>(cell + c)), sums[1] += term(load<Floats>(cell + c + kLanes));
    for (; c < channels; c += kLanes) {
      const Words outside = (Words)(lane_bits<kLanes>(0) >= 1u << std::min<int64_t>(channels - c, kLanes));
      sums[0] += zero_where<kLanes>(outside, term(load_some(cell + c, channels - c)));
    }
    return reduce_lanes(sums[0] + sums[1], [](auto a, auto b) SD_LAMBDA { return a + b; }) / float(channels);
  };
  const float mean = mean_of([](Floats v) SD_LAMBDA { return v; });
  const float gain = 1 / std::sqrt(mean_of([=](Floats v) SD_LAMBDA { return (v - mean) * (v - mean); }) + eps);
  for (int64_t c = first; c < last; c += kLanes)
    store_some(to + c - first, (load_some(cell + c, last - c) - mean) * gain, last - c);
}

}  // namespace

// `count` cells of the layer's input, `step` apart from `start` on, for those channels of one source's `map`.
void Kernel::read_line(const Input& source, const float* map, const int64_t (&start)[3], int64_t step, int64_t count,
                       Span channels, float* to, int64_t pitch) const {
  const int64_t *const size = source.size, *const in = layer_.in, own = source.channels;
  const int64_t length = channels.last - channels.first;
  const auto line_at = [&](int64_t z, int64_t y) { return map + (z * size[1] + y) * size[2] * own + channels.first; };
  if (source.mode == Input::kNearest) {
    const float* const line = line_at(start[0] / (in[0] / size[0]), start[1] / (in[1] / size[1]));
    const int64_t repeat = in[2] / size[2];
    for (int64_t i = 0, x = start[2] / repeat, phase = start[2] % repeat; i < count; ++i, to += pitch) {
      if (layer_.layer_norm) normalise(line + x * own - channels.first, own, float(layer_.eps), channels, to);
      for (int64_t c = 0; c < length && !layer_.layer_norm; c += kLanes)
        store_some(to + c, load_some(line + x * own + c, length - c), length - c);
      for (phase += step; phase >= repeat; phase -= repeat) ++x;
    }
    return;
  }
  // First the source's lines are blended into one, and then its cells.
  const auto between = [&](int a, int64_t at) { return Between(at, size[a], in[a], source.mode); };
  const Between z = between(0, start[0]), y = between(1, start[1]);
  const int64_t left = between(2, start[2]).low, right = between(2, start[2] + (count - 1) * step).high;
  const float* const lines[] = {line_at(z.low, y.low), line_at(z.low, y.high), line_at(z.high, y.low),
                                line_at(z.high, y.high)};
  thread_local Scratch<float> scratch;
  const int64_t padded = round_up(length, kLanes);
  float* const blended = scratch.get((right - left + 1) * padded);
  for (int64_t x = left; x <= right; ++x)
    for (int64_t c = 0; c < length; c += kLanes) {
      const auto cell = [&](int line) SD_LAMBDA { return load_some(lines[line] + x * own + c, length - c); };
      Floats v = size[1] == in[1] ? cell(0) : mix(cell(0), cell(1), y.share);
      if (size[0] != in[0]) v = mix(v, mix(cell(2), cell(3), y.share), z.share);
      store(blended + (x - left) * padded + c, v);
    }
  for (int64_t i = 0; i < count; ++i, to += pitch) {
    const Between x = between(2, start[2] + i * step);
    const float *const low = blended + (x.low - left) * padded, *const high = blended + (x.high - left) * padded;
    for (int64_t c = 0; c < length; c += kLanes)
      store_some(to + c, mix(load<Floats>(low + c), load<Floats>(high + c), x.share), length - c);
  }
}

Box Kernel::inside(const Stage& stage) const {
  Box part{stage.box.row, {}, {}};
  for (int a = 0; a < 3; ++a) {
    const int64_t start = stage.box.start[a], extent = stage.box.extent[a], step = stage.step[a];
    part.start[a] = std::min(start < 0 ? ceil_div(-start, step) : 0, extent);
    const int64_t end = start < layer_.in[a] ? ceil_div(layer_.in[a] - start, step) : 0;
    part.extent[a] = std::max<int64_t>(std::min(end, extent) - part.start[a], 0);
  }
  return part;
}

bool Kernel::only_drops_channels() const {
  const Layer& l = layer_;
  const bool bare = !(l.moments.kind || l.layer_norm || l.prologue.term_count || l.prologue.activation || l.gate.kind);
  const bool one_source = l.input_count == 1 && std::equal(l.in, l.in + 3, l.inputs->size);
  return bare && one_source && !l.token_mask && (!l.mask || (mask_.whole_map() && !mask_.scales));
}

int64_t Kernel::kept_channels(int64_t row, int32_t* kept) const {
  const uint32_t* const words = dropped_words(mask_.flattened(), {row, 1, 0, mask_.groups(), {0, 0, 0}, {1, 1, 1}});
  int64_t count = 0;
  for (int64_t c = 0; c < layer_.in_channels; ++c)
    kept[count] = int32_t(c), count += !(words[mask_.coupled ? 0 : c >> 5] >> (c & 31) & 1);
  return count;
}

void Kernel::fill(const Group& group, const Stage& stage, float padding) const {
  const Box part = inside(stage);
  const int64_t width = stage.box.extent[2], left = part.start[2], right = left + part.extent[2];
  if (part.cells() < stage.box.cells())
    each_line(stage.box, [&](int64_t z, int64_t y) {
      const bool in = uint64_t(z - part.start[0]) < uint64_t(part.extent[0]) &&
                      uint64_t(y - part.start[1]) < uint64_t(part.extent[1]);
      std::fill(stage.cell(z, y, 0), stage.cell(z, y, in ? left : width), padding);
      if (in) std::fill(stage.cell(z, y, right), stage.cell(z, y, width), padding);
    });
  if (!part.cells()) return;
  if (feeder) feeder->feed(group, stage);
  apply(group, stage, part, feeder != nullptr);
}

void Kernel::apply(const Group& group, const Stage& stage, const Box& part, bool staged) const {
  const Layer& l = layer_;
  const int64_t row = part.row, first = stage.first, channels = stage.last - first, padded = round_up(channels, kLanes);
  Window window{row, 1, 0, 1, {}, {}};  // of the input
  for (int a = 0; a < 3; ++a) {
    window.start[a] = stage.box.start[a] + part.start[a] * stage.step[a];
    window.extent[a] = (part.extent[a] - 1) * stage.step[a] + 1;
  }

  // This row's vectors.
  thread_local Scratch<float> vector_scratch;
  float *const scale = vector_scratch.get(3 * padded), *const shift = scale + padded, *const gains = shift + padded;
  thread_local Scratch<uint32_t> kept_scratch;
  uint32_t* const kept = kept_scratch.get(padded);
  const float* const moments = row_of(l.moments, group, row, 2 * l.in_channels);
  const float* const gate = row_of(l.gate, group, row, l.in_channels);
  const float mask_scale = l.mask ? float(mask_.scale_of(row)) : 1;
  const float early = l.masks_first ? mask_scale : 1, late = l.masks_first ? 1 : mask_scale;
  const uint32_t* words = nullptr;
  const bool by_cell = l.mask && !mask_.whole_map();
  if (l.mask) {
    if (!mask_.coupled) window.group = first / 32, window.groups = ceil_div(stage.last, 32) - window.group;
    words = by_cell ? dropped_words(mask_, window)
                    : dropped_words(mask_.flattened(), {row, 1, window.group, window.groups, {0, 0, 0}, {1, 1, 1}});
  }
  for (int64_t c = 0, at = first; c < channels; c += kLanes, at += kLanes) {
    Floats a = load<Floats>(&prologue_.scale[at]) * early, b = load<Floats>(&prologue_.shift[at]) * early;
    if (moments)
      b += a * load_some(moments + l.in_channels + at, channels - c), a *= load_some(moments + at, channels - c);
    const Floats gain = gate ? load_some(gate + at, channels - c) * late : splat<Floats>(late);
    const uint32_t word = words && !by_cell ? words[mask_.coupled ? 0 : at / 32 - window.group] >> (at & 31) : 0;
    store(kept + c, (splat<Words>(word) & lane_bits<kLanes>(0)) == 0);
    store(scale + c, a), store(shift + c, b), store(gains + c, gain);
  }
  const Activation activation = prologue_.activation;
  Pass pass{scale, shift, activation == kPrelu ? &prologue_.slopes[first] : nullptr, Clamp(activation), gains, kept,
            first % 32, l.mask && !mask_.coupled ? window.cells() : 0, channels, nullptr};
  Repeats repeats;
  if (!first && channels < kLanes && stage.pitch == channels && part.cells() > 8 * kLanes)
    repeats.take(pass), pass.repeats = &repeats;
  const bool own_pass = !Clamp::covers(activation) && activation != kPrelu;
  const bool affine = moments || l.prologue.term_count || l.masks_first || (activation && !own_pass);
  const Front front = activation == kPrelu ? kSloped : affine ? kClamped : kNoFront;
  const Back back = by_cell ? kMasked : l.mask || gate ? kGained : kNoBack;

  const int64_t count = part.extent[2], step = stage.step[2], pitch = stage.pitch;
  each_line(part, [&](int64_t z, int64_t y) {
    float* const to = stage.cell(part.start[0] + z, part.start[1] + y, part.start[2]);
    const float* from = to;
    int64_t from_pitch = pitch;
    const int64_t in_z = window.start[0] + z * stage.step[0], in_y = window.start[1] + y * stage.step[1];
    for (int64_t s = 0, offset = 0; s < l.input_count && !staged; offset += l.inputs[s++].channels) {
      const Input& source = l.inputs[s];
      const int64_t low = std::max(first, offset), high = std::min(stage.last, offset + source.channels);
      if (low >= high) continue;
      const int64_t own = source.channels;
      const float* const map = row_of(source.place, group, row, cells_of(source.size) * own);
      const bool whole_lines = source.mode == Input::kNearest && source.size[2] == l.in[2];
      if (high - low == channels && whole_lines && !l.layer_norm) {
        const auto own_line = [&](int a, int64_t at) {
          return source.size[a] == l.in[a] ? at : at * source.size[a] / l.in[a];
        };
        const int64_t line = own_line(0, in_z) * source.size[1] + own_line(1, in_y);
        from = map + (line * l.in[2] + window.start[2]) * own + low - offset, from_pitch = step * own;
        break;
      }
      read_line(source, map, {in_z, in_y, window.start[2]}, step, count, {low - offset, high - offset},
                to + low - first, pitch);
    }
    const uint32_t* const line_words =
        by_cell ? words + (z * stage.step[0] * window.extent[1] + y * stage.step[1]) * window.extent[2] : nullptr;
    if (own_pass) {
      if (front || from != to) kPasses[front][kNoBack](pass, from, from_pitch, to, pitch, count, nullptr, 1);
      prologue_.activate(to, pitch, count, first, stage.last);
      from = to, from_pitch = pitch;
    }
    if (from != to || (front && !own_pass) || back || (channels % kLanes && pitch > channels))
      kPasses[own_pass ? kNoFront : front][back](pass, from, from_pitch, to, pitch, count, line_words, step);
    for (int64_t i = 0, cell = (in_z * l.in[1] + in_y) * l.in[2] + window.start[2]; l.token_mask && i < count; ++i) {
      const TokenWords::Cell bits = group.in_words.at(row, cell + i * step);
      const float gain = float(l.token_mask->scale);
      float* const values = to + i * pitch;
      for (int64_t c = 0; c < channels; c += kLanes)
        store_some(values + c, bits.drop(load_some(values + c, channels - c) * gain, first + c), channels - c);
    }
  });
}

}  // namespace structdrop
