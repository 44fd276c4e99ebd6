// out = (mask * softmax(q k^T * scale + bias)) v, for each head.
//
// A thread takes some queries of one row through all the heads. Their scores exist a few queries at a time, in the
// cache.
#include "kernel.h"
#include "weights.h"
#include "words.h"

namespace structdrop {
namespace {

constexpr int64_t kTileQueries = 4 * kKernelRows, kMostQueries = 256, kMostWords = 1 << 18;
constexpr int64_t kKeyStep = kUnroll * kLanes;

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Layer& layer, const Pipeline& pipeline) : Kernel(layer, pipeline), a_(*layer.attention) {}

 private:
  // Queries of one row, the keys that they may see, and their mask's words.
  struct Piece {
    int64_t row;
    Span queries, keys;
    const uint32_t* words;
  };

  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override {
    const int64_t all = int64_t(rows.size()) * layer_.out[2];
    int64_t most = std::clamp<int64_t>(kMostWords / a_.key_count, 2 * kTileQueries, kMostQueries);
    if (threads > 1) most = std::clamp<int64_t>(ceil_div(all, threads), kTileQueries, most);
    std::vector<Piece> pieces;
    for (const int64_t row : rows) {
      const auto [first, last] = span_of(layer_.span, group, row, layer_.out[2]);
      for (int64_t parts = ceil_div(last - first, most), part = parts; part--;) {
        const Span queries{first + edge_of(part, parts, last - first), first + edge_of(part + 1, parts, last - first)};
        Span keys = span_of(a_.key_span, group, row, a_.key_count);
        if (a_.causal) keys.last = std::max(keys.first, std::min(keys.last, queries.last));
        pieces.push_back({row, queries, keys, nullptr});
      }
    }
    return in_pieces(int64_t(pieces.size()), threads, [&](int64_t at) { run_piece(group, pieces[at]); });
  }

  const float* vectors(const Heads& of, const Group& group, int64_t row, int64_t head, int64_t token) const {
    const float* const start = row_of(of.place, group, row, of.floats);
    return start ? start + of.offset + head / (a_.queries.count / of.count) * of.head_step + token * of.token_step
                 : start;
  }

  // Attention's own stream has a word for 32 keys. An element mask, as of an nn.Dropout, has one for 32 heads.
  const uint32_t* draw(const Piece& piece) const {
    const int64_t first = piece.queries.first, count = piece.queries.last - first;
    const int64_t each = mask_.pitch ? a_.queries.count : a_.key_count;
    const int64_t groups = mask_.pitch ? std::max<int64_t>(ceil_div(piece.keys.last, 32), 1) : mask_.groups();
    return dropped_words(mask_.flattened(), {piece.row, 1, 0, groups, {0, 0, first * each}, {1, 1, count * each}});
  }

  // Column j of the scores is key `base + j`. The base is aligned, so that a vector's keys lie in one word of the mask.
  void run_piece(const Group& group, Piece piece) const {
    const int64_t heads = a_.queries.count, depth = round_up(a_.queries.width, kDepthStep), width = a_.values.width;
    const int64_t base = piece.keys.first / kLanes * kLanes, skipped = piece.keys.first - base;
    const int64_t seen = piece.keys.last - base, columns = round_up(std::max<int64_t>(seen, 1), kLanes);
    const int64_t steps = round_up(seen, kDepthStep), out_columns = round_up(width, kLanes);
    const int64_t pitch = odd_lines(round_up(columns, kKeyStep));
    thread_local Scratch<float> scratch;
    float* const keys = scratch.get(columns * (depth + out_columns) + kTileQueries * (pitch + out_columns + depth));
    float *const values = keys + columns * depth, *const scores = values + columns * out_columns;
    float *const sums = scores + kTileQueries * pitch, *const queries = sums + kTileQueries * out_columns;
    if (layer_.mask) piece.words = draw(piece);
    const int64_t start = 0;

    for (int64_t head = 0; head < heads; ++head) {
      if (head % (heads / a_.keys.count) == 0) pack_keys(vectors(a_.keys, group, piece.row, head, base), seen, keys);
      if (head % (heads / a_.values.count) == 0)
        pack_values(vectors(a_.values, group, piece.row, head, base), {skipped, seen}, values);
      for (int64_t first = piece.queries.first; first < piece.queries.last; first += kTileQueries) {
        const int64_t count = std::min(kTileQueries, piece.queries.last - first);
        const float* const from = vectors(a_.queries, group, piece.row, head, first);
        for (int64_t i = 0; i < count; ++i)
          for (int64_t c = 0; c < depth; c += kLanes) {
            const Floats v = load_some(from + i * a_.queries.token_step + c, a_.queries.width - c);
            store_some(queries + i * depth + c, v * float(a_.scale), depth - c);
          }
        multiply({queries, depth}, count, keys, {&start, 1, depth}, columns, nullptr, {scores, pitch});
        float gains[kTileQueries];
        for (int64_t i = 0; i < count; ++i)
          gains[i] =
              weigh(scores + i * pitch, vectors(a_.bias, group, piece.row, head, first + i), piece, head, first + i);
        multiply({scores, pitch}, count, values, {&start, 1, steps}, out_columns, nullptr, {sums, out_columns});
        float* const out = result(group, piece.row) + first * layer_.out_channels + head * width;
        for (int64_t i = 0; i < count; ++i)
          for (int64_t c = 0; c < width; c += kLanes)
            store_some(out + i * layer_.out_channels + c, load<Floats>(sums + i * out_columns + c) * gains[i],
                       width - c);
      }
    }
  }

  // As panels of (depth, keys).
  void pack_keys(const float* from, int64_t count, float* to) const {
    const int64_t real = a_.keys.width, depth = round_up(real, kDepthStep), step = a_.keys.token_step;
    for (int64_t first = 0; first < std::max<int64_t>(count, 1); first += kPanel) {
      const int64_t rows = std::min<int64_t>(kPanel, count - first),
                    width = round_up(std::max<int64_t>(rows, 1), kLanes);
      transpose_rows({from + first * step, step}, 1, rows, real, to, width);
      std::fill(to + real * width, to + depth * width, 0.f);
      to += depth * width;
    }
  }

  // As panels of (keys, channels), with zeros for keys outside the span, which may never have been written.
  void pack_values(const float* from, Span keys, float* to) const {
    const int64_t width = a_.values.width;
    for (int64_t first = 0; first < width; first += kPanel)
      for (int64_t key = 0; key < round_up(keys.last, kDepthStep); ++key)
        for (int64_t c = first; c < std::min(first + kPanel, width); c += kLanes, to += kLanes) {
          const bool real = key >= keys.first && key < keys.last;
          store(to, real ? load_some(from + key * a_.values.token_step + c, width - c) : Floats{});
        }
  }

  // Turns one query's scores into its masked weights, less their common factor, which it returns. The mask multiplies
  // only the numerator of the softmax.
  float weigh(float* scores, const float* bias, const Piece& piece, int64_t head, int64_t query) const {
    const int64_t base = piece.keys.first / kLanes * kLanes, seen = piece.keys.last - base;
    const int64_t last = a_.causal ? std::clamp(query + 1 - base, int64_t{0}, seen) : seen;
    const int64_t padded = round_up(last, kKeyStep);
    for (int64_t j = 0; bias && j < last; j += kLanes) {
      const Floats term = load_some(bias + base + j, last - j), score = load<Floats>(scores + j);
      store(scores + j, a_.fills ? (term != 0 ? term : score) : score + term);
    }
    std::fill(scores, scores + piece.keys.first - base, -kInfinity);
    std::fill(scores + last, scores + padded, -kInfinity);
    std::fill(scores + padded, scores + std::max(padded, round_up(seen, kDepthStep)), 0.f);
    Floats most = splat<Floats>(-kInfinity), total{};
    for (int64_t j = 0; j < padded; j += kLanes) most = at_least(most, load<Floats>(scores + j));
    float top = reduce_lanes(most, [](auto a, auto b) SD_LAMBDA { return a > b ? a : b; });
    const bool blind = top == -kInfinity;  // the query sees no key
    if (blind && a_.safe) top = 0;

    const int64_t queries = piece.queries.last - piece.queries.first, own = query - piece.queries.first;
    const int64_t heads = a_.queries.count;
    for (int64_t j = 0; j < padded; j += kKeyStep) {
      Unrolled power, weight;
      SD_EACH(power[i] = (load<Floats>(scores + j + i * kLanes) - top) * 1.44269504f);
      SD_EACH(weight[i] = at_least(power[i], splat<Floats>(-100.f)));
      power_of_two(weight);
      SD_EACH(total += weight[i] = power[i] < -100 ? Floats{} : weight[i]);  // no product with it is subnormal
      for (int64_t i = 0, key = base + j; piece.words && i < kUnroll && key < base + last; ++i, key += kLanes) {
        if (mask_.pitch) {
          const uint32_t word = piece.words[(key / 32 * queries + own) * heads + head] >> key % 32;
          weight[i] = zero_where<kLanes>(splat<Words>(word) & lane_bits<kLanes>(0), weight[i]);
        } else {
          const uint32_t* const words = piece.words + (head / 32 * queries + own) * a_.key_count + key;
          weight[i] = zero_where<kLanes>(load<Words>(words) & 1u << head % 32, weight[i]);
        }
      }
      SD_EACH(store(scores + j + i * kLanes, weight[i]));
    }
    const float sum = reduce_lanes(total, [](auto a, auto b) SD_LAMBDA { return a + b; });
    return blind && a_.safe && sum == 0 ? 0 : (layer_.mask ? float(mask_.scale) : 1) / sum;
  }

  const Attention& a_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const Layer& layer, const Pipeline& pipeline) {
  return std::make_unique<AttentionKernel>(layer, pipeline);
}

}  // namespace structdrop
