// Winograd's convolution in the plane, or along a line. Depth, and taps beyond the first three, add to the products'
// sum.
//
// A thread takes a block of tiles. It transforms their inputs, multiplies at each point, and writes the output
// transform through the epilogue. A tile whose inputs differ too much in size is then computed again, directly.
#include <numeric>

#include "direct.h"
#include "tiles.h"
#include "weights.h"

namespace structdrop {
namespace {

constexpr int64_t kStageChannels = 64, kStripTiles = 4;

thread_local Scratch<float> input_scratch, product_scratch, stage_scratch, strip_scratch;
thread_local Scratch<uint32_t> size_scratch;

template <class Y, class X>
class Winograd final : public Kernel {
  static constexpr int kPoints = Y::kPoints * X::kPoints;
  static constexpr bool kDoubles = X::kOut > X::kStep;  // it is transposed, at stride 2

 public:
  Winograd(const Layer& layer, const Pipeline& pipeline)
      : Kernel(layer, pipeline),
        direct_(layer, pipeline, false),
        format_(format_of(layer.compute)),
        grid_{layer.out[0], ceil_div(layer.out[1], Y::kOut * spread_[1]), ceil_div(layer.out[2], X::kOut * spread_[2])},
        padding_{padding_of(0), padding_of(1), padding_of(2)},
        parts_{ceil_div(layer.taps[1], Y::kTaps), ceil_div(layer.taps[2], X::kTaps)},
        part_depth_(round_up(layer.in_channels, parts_[0] * parts_[1] > 1 ? kLanes : kDepthStep)),
        length_(parts_[0] * parts_[1] * part_depth_),
        depth_(layer.taps[0] * length_),
        pitch_(odd_lines(length_)),
        columns_(round_up(layer.out_channels, kLanes)),
        column_words_(format_ ? layer.taps[0] * (length_ / format_->per_word + kPanelHeader) : depth_) {
    const int64_t floats = kPoints * column_words_ * columns_;
    packs_ahead_ =
        floats <= kMostPackedFloats && (layer.rows * cells_of(grid_) * cells_of(residues_) > 160 || floats < 1 << 16);
  }

  int64_t packed_floats() const override {
    return packs_ahead_ ? ceil_div(columns_, kSlab) * kPoints * point_step(0) : 0;
  }
  int64_t pack_pieces() const override { return packs_ahead_ ? ceil_div(columns_, kPanel) : 0; }

  // As (slabs, points, panels, depth, columns of the panel), which is read from front to back.
  void pack(int64_t piece) const override {
    const int64_t column = piece * kPanel, slab = column / kSlab;
    const Taps taps = taps_of(column);
    float* const panels = packed_slab(slab) + column % kSlab * column_words_;
    if (!format_) return transform_weights<0, Y::kPoints>(taps, width_of(column), panels, point_step(slab));
    for (int y = 0; y < Y::kPoints; ++y)
      pack_line(y, taps, width_of(column), panels + y * X::kPoints * point_step(slab), point_step(slab));
  }

 private:
  // A transposed convolution at stride 1 is a plain one with its taps in reverse.
  int64_t padding_of(int axis) const {
    return kDoubles ? 0 : layer_.transposed ? layer_.taps[axis] - 1 - layer_.padding[axis] : layer_.padding[axis];
  }
  uint32_t huge_bits() const { return format_ ? kLargeBits : kHugeBits; }
  int64_t width_of(int64_t column) const { return std::min<int64_t>(kPanel, columns_ - column); }
  int64_t slab_width(int64_t slab) const { return std::min<int64_t>(kSlab, columns_ - slab * kSlab); }
  int64_t point_step(int64_t slab) const { return odd_lines(column_words_ * slab_width(slab)); }
  float* packed_slab(int64_t slab) const { return packed_ + slab * kPoints * point_step(0); }

  Taps taps_of(int64_t column) const {
    const Layer& l = layer_;
    const int64_t width = width_of(column);
    const Taps taps =
        gather_taps({pipeline_.tensors[l.weight] + column * l.out_step, l.out_step, l.in_step, l.tap_step},
                    std::min(width, l.out_channels - column), l.in_channels, cells_of(l.taps), width, nullptr);
    Words size{};
    for (int64_t tap = 0; tap < cells_of(l.taps); ++tap)
      for (int64_t c = 0; c < l.in_channels; ++c)
        for (int64_t j = 0; j < width; j += kLanes)
          size = larger(size, magnitude(load<Floats>(taps.data + tap * taps.tap_step + c * taps.in_step + j)));
    if (largest_lane(size) >= huge_bits()) tame_ = false;
    return l.transposed ? Taps{taps.data + (cells_of(l.taps) - 1) * taps.tap_step, taps.in_step, -taps.tap_step} : taps;
  }

  // Writes the panels of the points in lines kFirst to kLast, `step` apart. The compiler drops the other lines' work.
  template <int kFirst, int kLast>
  __attribute__((noinline)) void transform_weights(const Taps taps, int64_t width, float* panels, int64_t step) const {
    static const float kZeros[kPanel] = {};
    const int64_t* const size = layer_.taps;
    for (int64_t part = 0; part < depth_ / part_depth_; ++part, panels += part_depth_ * width) {
      const int64_t z = part / (parts_[0] * parts_[1]), top = part / parts_[1] % parts_[0] * Y::kTaps,
                    left = part % parts_[1] * X::kTaps;
      const float* const first = taps.data + ((z * size[1] + top) * size[2] + left) * taps.tap_step;
      const int64_t height = size[1] - top, across = size[2] - left, line_step = size[2] * taps.tap_step,
                    channels = layer_.in_channels;
      const bool whole = height >= Y::kTaps && across >= X::kTaps;
      for (int64_t in = 0; in < part_depth_; ++in)
        for (int64_t lane = 0; lane < width; lane += kLanes) {
          const float* const from = first + in * taps.in_step + lane;
          Floats g[Y::kTaps][X::kTaps];
          const auto read = [&](auto checked) SD_LAMBDA {
            SD_UNROLL
            for (int y = 0; y < Y::kTaps; ++y) {
              SD_UNROLL
              for (int x = 0; x < X::kTaps; ++x) {
                const bool real = !checked() || (in < channels && y < height && x < across);
                g[y][x] = load<Floats>(real ? from + y * line_step + x * taps.tap_step : kZeros);
              }
            }
          };
          whole && in < channels ? read(std::false_type{}) : read(std::true_type{});
          int64_t at = in * width + lane;
          transform_tile<Y::kTaps, Y::kPoints, Y::weight, X::kTaps, X::kPoints, X::weight>(
              [&](int y, int x) SD_LAMBDA { return g[y][x]; },
              [&](int y, int, Floats u) SD_LAMBDA {
                if (y < kFirst || y >= kLast) return;
                asm("" : "+r"(at));  // or GCC works out every point's offset beforehand, and spills them
                store(panels + std::exchange(at, at + step), u);
              });
        }
    }
  }

  // The panels of one line of points. A narrow format has a scale for each tap in depth.
  void pack_line(int y, const Taps taps, int64_t width, float* panels, int64_t step) const {
    thread_local Scratch<float> scratch;
    const int64_t room = format_ ? odd_lines(depth_ * width) : step, runs = layer_.taps[0];
    float* const floats = format_ ? scratch.get(X::kPoints * room) : panels;
    with_count<Y::kPoints>(
        y + 1, [&](auto end) { this->template transform_weights<end() - 1, end()>(taps, width, floats, room); });
    for (int x = 0; x < X::kPoints && format_; ++x)
      for (int64_t run = 0; run < runs; ++run)
        format_->pack(floats + x * room + run * length_ * width, 1, length_, width,
                      panels + x * step + run * column_words_ / runs * width);
  }

  // `multiply` for rows of words, each with its step.
  void multiply_narrow(const float* inputs, const float* steps, int64_t rows, const float* panels, Runs runs,
                       int64_t columns, Matrix<float> products) const {
    static const float kZeros[kSlab] = {};
    const float* in[kMostTileRows];
    float* out[kMostTileRows];
    NarrowTile tile{in, out, nullptr, nullptr, nullptr, 0, 0, nullptr, 1, length_ / format_->per_word, panels,
                    column_words_, 0, columns, nullptr, kZeros, Clamp(kIdentity)};
    for (int64_t row = 0; row < rows; row += tile.rows) {
      tile.rows = std::min(format_->tile_rows, rows - row);
      for (int64_t i = 0; i < tile.rows; ++i)
        in[i] = inputs + (row + i) * pitch_, out[i] = products.data + (row + i) * products.pitch;
      for (int64_t run = 0; run < runs.count; ++run) {
        tile.offsets = runs.offsets + run, tile.steps = steps + row + runs.offsets[run] / pitch_;
        tile.words_before = run * (tile.length + kPanelHeader), tile.residual = run ? out : nullptr;
        format_->multiply(tile);
      }
    }
  }

  // Small weights stay in the cache, and then so should the block. Large ones take a large block to pay for reading or
  // packing them again.
  int64_t compute(const Group& group, std::vector<int64_t> rows, int64_t threads) const override {
    const int64_t all = int64_t(rows.size()) * cells_of(grid_) * cells_of(residues_), slabs = ceil_div(columns_, kSlab);
    const int64_t tile_floats = kPoints * (pitch_ * layer_.stride[0] + slab_width(0));
    int64_t tiles = std::clamp<int64_t>((3 << 20) / tile_floats, 24, 192);
    if (packs_ahead_)
      tiles = std::clamp<int64_t>(std::max<int64_t>(packed_floats() / 2, 64 << 10) / tile_floats,
                                  layer_.taps[0] > 1 ? 64 : 24, 120);
    if (packs_ahead_ && threads > 1) tiles = std::clamp<int64_t>(all / (2 * threads), 12, tiles);
    const Blocks blocks(std::move(rows), grid_, residues_, tiles, threads);
    const int64_t splits =
        blocks.count() < 2 * threads ? std::min(slabs, threads / std::gcd(threads, blocks.count())) : 1;
    return in_pieces(blocks.count() * splits, threads, [&](int64_t piece) {
      thread_local std::vector<Box> boxes;
      blocks.boxes(piece / splits, boxes);
      run_block(group, boxes, edge_of(piece % splits, splits, slabs), edge_of(piece % splits + 1, splits, slabs));
    });
  }

  // A block's tiles are numbered by (depth, box, line, column). Its input planes lie in the order of their phase under
  // the stride, so that each tap in depth reads consecutive ones.
  void run_block(const Group& group, const std::vector<Box>& boxes, int64_t first_slab, int64_t last_slab) const {
    const Layer& l = layer_;
    const int64_t depth = boxes[0].extent[0], box_tiles = boxes[0].extent[1] * boxes[0].extent[2];
    const int64_t plane_tiles = int64_t(boxes.size()) * box_tiles, tiles = depth * plane_tiles, stride = l.stride[0];
    const int64_t planes = (depth - 1) * stride + l.taps[0], phase_planes = ceil_div(planes, stride);
    const auto place = [&](int64_t plane) { return (plane % stride * phase_planes + plane / stride) * plane_tiles; };
    const int64_t in_rows = std::min(stride, l.taps[0]) * phase_planes * plane_tiles,
                  in_step = odd_lines(in_rows * pitch_);
    float* const inputs = input_scratch.get(kPoints * (in_step + in_rows) + kLanes);
    float* const steps = inputs + kPoints * in_step;
    thread_local std::vector<char> uneven;
    uneven.assign(planes * plane_tiles, false);
    for (size_t b = 0; b < boxes.size(); ++b)
      for (int64_t plane = 0; plane < planes; ++plane)
        if (plane % stride < l.taps[0])
          read_plane(group, boxes[b], boxes[b].start[0] * stride - padding_[0] + plane,
                     inputs + (place(plane) + b * box_tiles) * pitch_, in_step,
                     &uneven[plane * plane_tiles + b * box_tiles]);

    for (int64_t point = 0; point < kPoints && format_; ++point) {
      float *const rows = inputs + point * in_step, *const own = steps + point * in_rows;
      format_->measure({rows, pitch_}, in_rows, length_, own);
      for (int64_t row = 0; row < in_rows; ++row) own[row] = format_->step(own[row]);
      format_->convert(rows, pitch_, in_rows, length_, own, rows, pitch_);
    }

    thread_local std::vector<int64_t> offsets;
    offsets.clear();
    for (int64_t tap = 0; tap < l.taps[0]; ++tap) offsets.push_back(place(tap) * pitch_);
    const Runs runs{offsets.data(), l.taps[0], length_};
    const Kept* const kept = format_ ? nullptr : kept_by_tile(boxes, box_tiles);
    const int64_t out_pitch = slab_width(0), out_step = odd_lines(tiles * out_pitch),
                  room = odd_lines(column_words_ * width_of(0));
    float* const products = product_scratch.get(kPoints * out_step + (packs_ahead_ ? 0 : X::kPoints * room));
    for (int64_t slab = first_slab; slab < last_slab; ++slab) {
      const auto multiply_at = [&](int64_t point, const float* panels, int64_t column, int64_t columns) {
        const Matrix<float> to{products + point * out_step + column, out_pitch};
        format_ ? multiply_narrow(inputs + point * in_step, steps + point * in_rows, tiles, panels, runs, columns, to)
                : multiply({inputs + point * in_step, pitch_}, tiles, panels, runs, columns, kept, to);
      };
      for (int point = 0; point < kPoints && packs_ahead_; ++point)
        multiply_at(point, packed_slab(slab) + point * point_step(slab), 0, slab_width(slab));
      // Or else one line of a panel's points is packed at a time, so that the product finds them in the cache.
      for (int64_t column = 0; column < slab_width(slab) && !packs_ahead_; column += kPanel) {
        const Taps taps = taps_of(slab * kSlab + column);
        const int64_t width = width_of(slab * kSlab + column);
        float* const panels = products + kPoints * out_step;
        for (int y = 0; y < Y::kPoints; ++y) {
          pack_line(y, taps, width, panels, room);
          for (int x = 0; x < X::kPoints; ++x) multiply_at(y * X::kPoints + x, panels + x * room, column, width);
        }
      }
      for (int64_t z = 0; z < depth; ++z)
        for (size_t b = 0; b < boxes.size(); ++b)
          write_plane(group, boxes[b], z, slab, products + (z * plane_tiles + b * box_tiles) * out_pitch, out_pitch,
                      out_step);
    }

    thread_local std::vector<Box> again;
    again.clear();
    if (!tame_) uneven.assign(uneven.size(), true);
    if (std::find(uneven.begin(), uneven.end(), true) == uneven.end()) return;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Box& box = boxes[tile % plane_tiles / box_tiles];
      const int64_t z = tile / plane_tiles, y = box.start[1] + tile % box_tiles / box.extent[2],
                    x = box.start[2] + tile % box.extent[2];
      bool any = false;
      for (int64_t tap = 0; tap < l.taps[0]; ++tap)
        any |= uneven[(z * stride + tap) * plane_tiles + tile % plane_tiles];
      constexpr int64_t kDown = std::min(Y::kOut, Y::kStep), kAcross = std::min(X::kOut, X::kStep);
      if (any)
        again.push_back({box.row,
                         {box.start[0] + z, y * kDown, x * kAcross},
                         {1, kDown, kAcross},
                         {0, box.residue[1], box.residue[2]}});
    }
    if (!again.empty())
      direct_.compute_boxes(group, again, first_slab * kSlab, std::min(last_slab * kSlab, l.out_channels));
  }

  // Channels that a mask takes from a whole row hold zeros, so the product may leave them out.
  const Kept* kept_by_tile(const std::vector<Box>& boxes, int64_t box_tiles) const {
    const int64_t channels = layer_.in_channels, count = int64_t(boxes.size()), tiles = boxes[0].cells() * count;
    const bool neighbours = box_tiles >= kKernelRows || (mask_.shared && boxes[0].extent[0] == 1);
    if (!layer_.mask || !mask_.whole_map() || length_ != part_depth_ || !neighbours || channels < 32) return nullptr;
    thread_local std::vector<int32_t> steps;
    thread_local std::vector<Kept> by_tile;
    steps.resize(count * (length_ + 1)), by_tile.assign(tiles, Kept{});
    for (int64_t b = 0; b < count; ++b) {
      const int64_t together = mask_.shared ? mask_.examples : 1;  // rows with one mask
      Kept own = b ? by_tile[b * box_tiles - 1] : Kept{};
      if (!b || boxes[b].row / together != boxes[b - 1].row / together) {
        int32_t* const list = &steps[b * (length_ + 1)];
        int64_t kept = kept_channels(boxes[b].row, list), zeros = channels - 1;
        for (int64_t n = kept - 1; n >= 0 && list[n] == zeros; --n) --zeros;
        const bool pays = zeros >= 0 && 32 * round_up(kept, kDepthStep) <= 31 * length_;  // a list has a small cost too
        while (pays && kept % kDepthStep) list[kept++] = int32_t(zeros);  // any channel of zeros fills it up
        own = pays ? Kept{list, kept} : Kept{};
      }
      for (int64_t z = 0; z < boxes[0].extent[0]; ++z)
        std::fill_n(&by_tile[(z * count + b) * box_tiles], box_tiles, own);
    }
    return by_tile.data();
  }

  __attribute__((noinline)) void read_plane(const Group& group, const Box& box, int64_t z, float* inputs,
                                            int64_t in_step, char* uneven) const {
    const Layer& l = layer_;
    const int64_t height = (box.extent[1] - 1) * Y::kStep + (parts_[0] - 1) * Y::kTaps + Y::kIn;
    const int64_t width = (box.extent[2] - 1) * X::kStep + (parts_[1] - 1) * X::kTaps + X::kIn;
    const int64_t top = box.start[1] * Y::kStep * spread_[1] + box.residue[1] - padding_[1];
    const int64_t left = box.start[2] * X::kStep * spread_[2] + box.residue[2] - padding_[2];
    const int64_t most = std::min(kStageChannels, round_up(l.in_channels, kLanes)), cells = height * width;
    Stage stage{{box.row, {z, top, left}, {1, height, width}},
                {1, spread_[1], spread_[2]},
                0,
                0,
                stage_scratch.get(cells * most),
                0};
    uint32_t* const sizes = size_scratch.get(cells * kLanes);  // each cell's largest magnitudes, as bits
    const int64_t strip_width = (kStripTiles - 1) * X::kStep + (parts_[1] - 1) * X::kTaps + X::kIn;
    float* const strip = strip_scratch.get(Y::kPoints * strip_width * most);
    for (; stage.first < l.in_channels; stage.first = stage.last) {
      stage.last = std::min(stage.first + most, l.in_channels);
      const int64_t pitch = stage.pitch = round_up(stage.last - stage.first, kLanes);
      fill(group, stage);
      for (int64_t cell = 0; cell < cells; ++cell) {
        Words size = stage.first ? load<Words>(sizes + cell * kLanes) : Words{};
        for (int64_t c = 0; c < pitch; c += kLanes)
          size = larger(size, magnitude(load<Floats>(stage.data + cell * pitch + c)));
        store(sizes + cell * kLanes, size);
      }
      // Down the columns of a strip of tiles, and then along its lines.
      for (int64_t ty = 0; ty < box.extent[1]; ++ty)
        for (int64_t part = 0; part < parts_[0]; ++part)
          for (int64_t tx = 0; tx < box.extent[2]; tx += kStripTiles) {
            const int64_t tiles = std::min(kStripTiles, box.extent[2] - tx),
                          floats = (strip_width - (kStripTiles - tiles) * X::kStep) * pitch;
            const float* lines = stage.cell(0, ty * Y::kStep + part * Y::kTaps, tx * X::kStep);
            for (int64_t at = 0; at < floats && Y::kIn > 1; at += kLanes) {
              Floats d[Y::kIn], t[Y::kPoints];
              SD_UNROLL
              for (int y = 0; y < Y::kIn; ++y) d[y] = load<Floats>(lines + y * width * pitch + at);
              Y::input(d, t);
              SD_UNROLL
              for (int y = 0; y < Y::kPoints; ++y) store(strip + y * floats + at, t[y]);
            }
            float* const to =
                inputs + (ty * box.extent[2] + tx) * pitch_ + part * parts_[1] * part_depth_ + stage.first;
            transform_lines(Y::kIn > 1 ? strip : lines, floats, pitch, tiles, to, in_step);
          }
    }
    if (uint64_t(z) >= uint64_t(l.in[0])) return;
    const int64_t down = outputs(box, 1) - box.start[1] * Y::kOut, across = outputs(box, 2) - box.start[2] * X::kOut;
    for (int64_t ty = 0; ty < box.extent[1]; ++ty)
      for (int64_t tx = 0; tx < box.extent[2]; ++tx)
        *uneven++ = is_uneven(sizes + (ty * Y::kStep * width + tx * X::kStep) * kLanes, width * kLanes,
                              down - ty * Y::kOut, across - tx * X::kOut);
  }

  SD_INLINE void transform_lines(const float* lines, int64_t line_step, int64_t pitch, int64_t tiles, float* to,
                                 int64_t in_step) const {
    const int64_t parts = parts_[1], tile_step = pitch_, part_step = part_depth_;
    for (int y = 0; y < Y::kPoints; ++y, lines += line_step, to += X::kPoints * in_step)
      for (int64_t part = 0; part < parts; ++part)
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const float* const from = lines + (tile * X::kStep + part * X::kTaps) * pitch;
          float* const points = to + tile * tile_step + part * part_step;
          for (int64_t c = 0; c < pitch; c += kLanes) {
            Floats d[X::kIn], t[X::kPoints];
            SD_UNROLL
            for (int x = 0; x < X::kIn; ++x) d[x] = load<Floats>(from + x * pitch + c);
            X::input(d, t);
            SD_UNROLL
            for (int x = 0; x < X::kPoints; ++x) store(points + x * in_step + c, t[x]);
          }
        }
  }

  // Whether the tile holds a NaN or an infinity, or a value far larger than all that one of its corner outputs reads.
  // The map has so many outputs `down` and `across` from the tile's first.
  SD_INLINE bool is_uneven(const uint32_t* sizes, int64_t line_step, int64_t down, int64_t across) const {
    const Layer& l = layer_;
    if (down < 1 || across < 1) return false;
    const auto largest = [&](int64_t top, int64_t left, int64_t height, int64_t width) SD_LAMBDA {
      Words size{};
      for (int64_t y = top; y < top + height; ++y)
        for (int64_t x = left; x < left + width; ++x)
          size = larger(size, load<Words>(sizes + y * line_step + x * kLanes));
      return largest_lane(size);
    };
    const int64_t bottom = (std::min<int64_t>(Y::kOut, down) - 1) * Y::kStep / Y::kOut;
    const int64_t right = (std::min<int64_t>(X::kOut, across) - 1) * X::kStep / X::kOut;
    const auto measure = [&](int64_t taps_y, int64_t taps_x, int64_t height, int64_t width) SD_LAMBDA {
      const auto corner = [&](int64_t top, int64_t left) SD_LAMBDA { return largest(top, left, taps_y, taps_x); };
      const uint32_t low = std::min({corner(0, 0), corner(0, right), corner(bottom, 0), corner(bottom, right)});
      const uint32_t high = largest(0, 0, height, width);
      return high >= huge_bits() || load<float>(&high) > kMostContrast * load<float>(&low);
    };
    if (kDoubles) return measure(2, 2, Y::kIn, X::kIn);
    if (l.taps[1] == Y::kTaps && l.taps[2] == X::kTaps) return measure(Y::kTaps, X::kTaps, Y::kIn, X::kIn);
    return measure(l.taps[1], l.taps[2], (parts_[0] - 1) * Y::kTaps + Y::kIn, (parts_[1] - 1) * X::kTaps + X::kIn);
  }

  __attribute__((noinline)) void write_plane(const Group& group, const Box& box, int64_t z, int64_t slab,
                                             const float* products, int64_t pitch, int64_t step) const {
    const Layer& l = layer_;
    const int64_t first = slab * kSlab, count = std::min<int64_t>(kSlab, l.out_channels - first);
    const int64_t cell = spread_[2] * l.out_channels, line = spread_[1] * l.out[2] * l.out_channels,
                  bottom = outputs(box, 1);
    const int64_t plane =
        (((box.start[0] + z) * l.out[1] + box.residue[1]) * l.out[2] + box.residue[2]) * l.out_channels + first;
    float* const out = result(group, box.row) + plane;
    const float* added = residual(group, box.row);
    if (added) added += plane;
    const float *const scales = &epilogue_.scale[first], *const shifts = &epilogue_.shift[first];
    const Clamp clamp(epilogue_.activation);
    const int64_t left = box.start[2] * X::kOut, right = std::min(left + box.extent[2] * X::kOut, outputs(box, 2));
    for (int64_t top = box.start[1] * Y::kOut; top < (box.start[1] + box.extent[1]) * Y::kOut; top += Y::kOut) {
      const int64_t height = std::min<int64_t>(Y::kOut, bottom - top);
      for (int64_t tx = 0, x0 = left; tx < box.extent[2]; ++tx, x0 += X::kOut, products += pitch) {
        alignas(64) float half[Y::kOut][X::kPoints][kSlab];
        for (int x = 0; x < X::kPoints; ++x)
          for (int64_t c = 0; c < count; c += kLanes) {
            Floats m[Y::kPoints], v[Y::kOut];
            SD_UNROLL
            for (int y = 0; y < Y::kPoints; ++y) m[y] = load<Floats>(products + (y * X::kPoints + x) * step + c);
            Y::output(m, v);
            SD_UNROLL
            for (int y = 0; y < Y::kOut; ++y) store(&half[y][x][c], v[y]);
          }
        const auto write = [&](auto checked) SD_LAMBDA {
          for (int64_t y = 0; y < height; ++y)
            for (int64_t c = 0, at = (top + y) * line + x0 * cell; c < count; c += kLanes, at += kLanes) {
              Floats m[X::kPoints], v[X::kOut];
              SD_UNROLL
              for (int x = 0; x < X::kPoints; ++x) m[x] = load<Floats>(&half[y][x][c]);
              X::output(m, v);
              const Floats scale = load<Floats>(scales + c), shift = load<Floats>(shifts + c);
              const int64_t lanes = checked() ? count - c : kLanes;
              SD_UNROLL
              for (int x = 0; x < X::kOut; ++x) {
                if (checked() && x0 + x >= right) break;
                Floats value = v[x] * scale + shift;
                if (added) prefetch(added + at, (x + 8) * cell), value += load_some(added + at + x * cell, lanes);
                prefetch(out + at, (x + 8) * cell);
                store_some(out + at + x * cell, clamp(value), lanes);
              }
            }
        };
        x0 + X::kOut <= right && count % kLanes == 0 ? write(std::false_type{}) : write(std::true_type{});
      }
      for (int64_t y = top; y < top + height && left < right && !Clamp::covers(epilogue_.activation); ++y)
        epilogue_.activate(out + y * line + left * cell, cell, right - left, first, first + count);
    }
  }

  const Direct direct_;
  const Format* const format_;  // null for float32
  const int64_t grid_[3];   // of tiles
  const int64_t padding_[3];
  const int64_t parts_[2];  // of three taps each, down and across
  const int64_t part_depth_, length_, depth_, pitch_, columns_, column_words_;
  bool packs_ahead_;
};

}  // namespace

// Its stride in the plane is 1; or 2, with three taps, and a padding of 1 if it is transposed. A transposed one has a
// depth only at stride 1. It has no groups, and a dilation only in the plane, at stride 1, untransposed.
std::unique_ptr<Kernel> make_winograd(const Layer& layer, const Pipeline& pipeline) {
  if (layer.kind == Layer::kSmallWinograd)
    return std::make_unique<Winograd<Winograd3Small, Winograd3Small>>(layer, pipeline);
  if (layer.stride[2] == 2 && layer.transposed)
    return std::make_unique<Winograd<Winograd3Stride2Transposed, Winograd3Stride2Transposed>>(layer, pipeline);
  if (layer.stride[2] == 2) return std::make_unique<Winograd<Winograd3Stride2, Winograd3Stride2>>(layer, pipeline);
  if (layer.taps[1] == 1) return std::make_unique<Winograd<Pointwise<1>, Winograd3>>(layer, pipeline);
  return std::make_unique<Winograd<Winograd3, Winograd3>>(layer, pipeline);
}

}  // namespace structdrop
