#include "formats.h"

#include <array>
#include <cmath>

#include "dots.h"

namespace structdrop {
namespace {

// A word for each lane, from the vectors value(0), value(1), ...
template <class Dot, class Value>
SD_INLINE Words joined(int bias, Value value) {
  Words word{};
  SD_UNROLL
  for (int at = 0; at < Dot::kPerWord; ++at) word |= Dot::encode(value(at), bias) << 32 / Dot::kPerWord * at;
  return word;
}

template <class Dot>
void convert(const float* from, int64_t pitch, int64_t cells, int64_t channels, const float* steps, float* to,
             int64_t to_pitch) {
  const int64_t words = channels / Dot::kPerWord;
  for (int64_t cell = 0; cell < cells; ++cell, from += pitch, to += to_pitch) {
    const float gain = 1 / steps[cell];
    for (int64_t j = 0; j < words; j += kLanes)
      store(to + j,
            joined<Dot>(Dot::kBias, [&](int at) SD_LAMBDA { return load<Floats>(from + at * words + j) * gain; }));
  }
}

template <class Dot>
void pack(const float* panel, int64_t runs, int64_t channels, int64_t width, float* to) {
  const int64_t words = channels / Dot::kPerWord;
  for (int64_t j = 0; j < width; j += kLanes) {
    Floats sizes[4] = {}, step = splat<Floats>(1.f);
    for (int64_t k = 0; k < runs * channels && Dot::kWeightLimit; k += 4)
      SD_EACH({
        const Floats w = load<Floats>(panel + (k + i) * width + j);
        sizes[i] = Dot::kByNorm ? sizes[i] + w * w : at_least(sizes[i], (Floats)magnitude(w));
      });
    for (int lane = 0; lane < kLanes && Dot::kWeightLimit; ++lane) {
      const float a = sizes[0][lane], b = sizes[1][lane], c = sizes[2][lane], d = sizes[3][lane];
      const float size = Dot::kByNorm ? std::sqrt(a + b + c + d) : std::max({a, b, c, d});
      step[lane] = std::max(size, 1e-15f) / std::max(Dot::kWeightLimit, 1);
    }
    const Floats gain = 1 / step;
    typename Dot::Sum biased{};  // what the inputs' bias adds to each sum
    float* word = to + kPanelHeader * width + j;
    for (const float* run = panel + j; run < panel + runs * channels * width; run += channels * width)
      for (int64_t k = 0; k < words; ++k, word += width) {
        const Words w =
            joined<Dot>(0, [&](int at) SD_LAMBDA { return load<Floats>(run + (at * words + k) * width) * gain; });
        store(word, w);
        if (Dot::kBias) Dot::add(biased, splat<Words>(Dot::kBias * 0x01010101u), w);
      }
    store(to + j, step), store(to + width + j, typename Dot::Sum{} - biased);
  }
}

// One panel, whose last vector has only `lanes`. Rows that the tile lacks repeat its last one, and are not written.
template <class Dot, int kVectors>
SD_INLINE void multiply_panel(const NarrowTile& tile, const float* panel, int64_t column, int64_t lanes) {
  constexpr int kRows = Dot::kRows, kWidth = kVectors * kLanes;
  const int64_t at = tile.out_shift + column;
  typename Dot::Sum sums[kRows][kVectors];
  SD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    SD_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = load<typename Dot::Sum>(panel + kWidth + j * kLanes);
    for (int line = 0; line < kWidth && i < tile.rows; line += 16) {
      __builtin_prefetch(beyond(tile.out[i], at + line + kWidth), 1);
      if (tile.residual) prefetch(tile.residual[i], at + line + kWidth);
      if (tile.centre) prefetch(tile.centre[i], at + line + kWidth);
    }
  }
  const float* words = panel + kPanelHeader * kWidth;
  for (int64_t run = 0; run < tile.runs; ++run) {
    const float* rows[kRows];
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = tile.in[std::min<int64_t>(i, tile.rows - 1)] + tile.offsets[run];
    const auto add = [&](int64_t k) SD_LAMBDA {
      Words b[kVectors];
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j, words += kLanes) b[j] = load<Words>(words);
      SD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Words a = splat<Words>(load<uint32_t>(rows[i] + k));
        SD_UNROLL
        for (int j = 0; j < kVectors; ++j) Dot::add(sums[i][j], a, b[j]);
      }
    };
    int64_t k = 0;
    for (const int64_t end = tile.length - 1; k < end; k += 2) {
      asm("" : "+r"(k));  // or GCC gives each of the loads its own offset, and spills those
      add(k), add(k + 1);
    }
    if (k < tile.length) add(k);
  }
  const Clamp clamp = tile.clamp;
  const auto write = [&](auto partial) SD_LAMBDA {
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i >= tile.rows) break;
      float* const out = tile.out[i] + at;
      const float* const centre = tile.centre ? tile.centre[i] + at : nullptr;
      const float* const added = tile.residual ? tile.residual[i] + at : nullptr;
      const Floats step = splat<Floats>(tile.steps[i]);
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const int64_t c = j * kLanes, n = partial() && j == kVectors - 1 ? lanes : kLanes;
        Floats v = Dot::value(sums[i][j]) * (step * load<Floats>(panel + c)) + load<Floats>(tile.shift + column + c);
        if (centre) v += load_some(centre + c, n) * load<Floats>(tile.scale + column + c);
        if (added) v += load_some(added + c, n);
        store_some(out + c, clamp(v), n);
      }
    }
  };
  lanes < kLanes ? write(std::true_type{}) : write(std::false_type{});
}

template <class Dot>
void multiply(const NarrowTile& given) {
  const NarrowTile tile = given;  // which no store can change
  for (int64_t column = 0; column < tile.columns; column += kPanel)
    with_count<kKernelVectors>(ceil_div(tile.columns - column, kLanes), [&](auto vectors) SD_LAMBDA {
      const float* const panel = tile.panels + column * tile.column_words + tile.words_before * vectors() * kLanes;
      multiply_panel<Dot, vectors()>(tile, panel, column, tile.columns - column - (vectors() - 1) * kLanes);
    });
}

template <class Dot>
Format row(double cost) {
  static_assert(Dot::kRows <= kMostTileRows);
  return {Dot::kPerWord, Dot::kRows, Dot::kByNorm, float(Dot::kLimit), cost, convert<Dot>, pack<Dot>, multiply<Dot>};
}

// Whether two forms of a format give the same product, on extremes and on values of all sizes.
[[maybe_unused]] bool agree(const Format& native, const Format& portable) {
  constexpr int64_t kDepth = 32;
  float results[2][kLanes] = {};
  for (const float amplitude : {0.f, 1.f}) {
    float inputs[kDepth + kLanes] = {}, weights[kDepth * kLanes], words[kDepth + kLanes], size, zeros[kLanes] = {};
    float panel[(kDepth + kPanelHeader) * kLanes];
    for (int n = 0; n < kDepth * kLanes; ++n) weights[n] = (n % 2 ? 8 : -8) + amplitude * float(n * 7 % 11);
    for (int n = 0; n < kDepth; ++n) inputs[n] = 8 - amplitude * float(n * 5 % 17);
    for (const Format* format : {&native, &portable}) {
      format->measure({inputs, kDepth}, 1, kDepth, &size);
      const float step = format->step(size), *const in = words;
      float* const out = results[format == &native];
      const int64_t start = 0;
      format->convert(inputs, kDepth, 1, kDepth, &step, words, kDepth), format->pack(weights, 1, kDepth, kLanes, panel);
      format->multiply({&in, &out, nullptr, nullptr, &step, 1, 0, &start, 1, kDepth / format->per_word, panel, 0, 0,
                        kLanes, nullptr, zeros, Clamp(kIdentity)});
    }
    if (!std::equal(results[0], results[0] + kLanes, results[1])) return false;
  }
  return true;
}

}  // namespace

void Format::measure(Matrix<const float> cells, int64_t count, int64_t channels, float* sizes,
                     const Deviation* deviation) const {
  const Deviation d = deviation ? *deviation : Deviation{};
  const auto each_cell = [&](auto norm, auto deviates) SD_LAMBDA {
    for (int64_t cell = 0; cell < count; ++cell) {
      Floats size[2] = {};
      const auto take = [&](Floats& own, int64_t c, int64_t lanes) SD_LAMBDA {
        Floats v = load_some(cells.data + cell * cells.pitch + c, lanes);
        if (deviates() && d.gains) v *= load_some(d.gains + c, lanes);
        if (deviates() && d.centre.data) v -= load_some(d.centre.data + cell * d.centre.pitch + c, lanes);
        if (deviates()) store_some(d.to + cell * channels + c, v, lanes);
        own = norm() ? own + v * v : (Floats)larger((Words)own, magnitude(v));
      };
      int64_t c = 0;
      for (; c + 2 * kLanes <= channels; c += 2 * kLanes) take(size[0], c, kLanes), take(size[1], c + kLanes, kLanes);
      for (; c < channels; c += kLanes) take(size[0], c, channels - c);
      if (norm())
        sizes[cell] = __builtin_sqrtf(reduce_lanes(size[0] + size[1], [](auto a, auto b) SD_LAMBDA { return a + b; }));
      else store(sizes + cell, largest_lane(larger((Words)size[0], (Words)size[1])));
    }
  };
  constexpr std::true_type yes;
  constexpr std::false_type no;
  by_norm ? (deviation ? each_cell(yes, yes) : each_cell(yes, no))
          : (deviation ? each_cell(no, yes) : each_cell(no, no));
}

const Format* format_of(Layer::Compute compute) {
  static const auto table = [] {
    std::array<Format, Layer::kComputes> formats{};
    formats[Layer::kInt16] = row<Int16>(0), formats[Layer::kBf16] = row<BFloat16>(0);
    formats[Layer::kInt8] = row<Int8>(0), formats[Layer::kInt7] = row<Int7>(0);
#define SD_ROW(name, Dot, present, time)                                                       \
  if (Format& format = formats[Layer::name]; !format.cost && (present) && agree(row<Dot>(time), format)) \
    format = row<Dot>(time);
    SD_NATIVE_DOTS(SD_ROW)
#undef SD_ROW
    return formats;
  }();
  return compute == Layer::kFloat32 ? nullptr : &table[compute];
}

// A native form has a cost, and is used, only if it agrees with the portable one.
SD_EXPORT double sd_format_cost(Layer::Compute compute) { return compute ? format_of(compute)->cost : 1; }

}  // namespace structdrop
