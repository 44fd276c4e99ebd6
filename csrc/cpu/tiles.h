// Convolution algorithms along one axis; applying one along both axes gives the 2-D algorithm.
//
// Each turns kIn inputs and kTaps weights into kPoints factors each, and the kPoints products into kOut outputs.
// Neighbouring tiles start kStep inputs apart. Summed over channels, each point's products are a matrix product.
// The weight gradient runs an algorithm with its weight and output transforms transposed.
#pragma once

#include "simd.h"

namespace structdrop {

// An output has about 2e-6 of the tile's largest input as its error, so beyond this ratio a small one would suffer.
constexpr float kMostContrast = 64;
constexpr uint32_t kHugeBits = 0x7b000000u;  // 2^119, from where a transform's sums may overflow

// Winograd F(4, 3): 36 products in 2-D, where the direct sum has 144. It interpolates at 0, +-a, +-b and infinity;
// these a and b lose less precision than the usual 1 and 2, and their powers are exact in float.
struct Winograd3 {
  static constexpr int kTaps = 3, kIn = 6, kPoints = 6, kOut = 4, kStep = 4;
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float over_a = 1 / (2.0 * aa * (aa - bb)), over_b = 1 / (2.0 * bb * (bb - aa));

  static SD_INLINE void input(const Floats* d, Floats* t) {
    const Floats even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Floats even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    t[0] = d[4] - (aa + bb) * d[2] + aa * bb * d[0];
    t[1] = even_a + a * odd_a;
    t[2] = even_a - a * odd_a;
    t[3] = even_b + b * odd_b;
    t[4] = even_b - b * odd_b;
    t[5] = d[5] - (aa + bb) * d[3] + aa * bb * d[1];
  }

  static SD_INLINE void weight(const Floats* g, Floats* u) {
    const Floats even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
    u[0] = g[0] * (1 / (aa * bb));
    u[1] = (even_a + a * g[1]) * over_a;
    u[2] = (even_a - a * g[1]) * over_a;
    u[3] = (even_b + b * g[1]) * over_b;
    u[4] = (even_b - b * g[1]) * over_b;
    u[5] = g[2];
  }

  static SD_INLINE void output(const Floats* m, Floats* y) {
    const Floats sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = a * gap_a + b * gap_b;
    y[2] = aa * sum_a + bb * sum_b;
    y[3] = m[5] + a * aa * gap_a + b * bb * gap_b;
  }

  static SD_INLINE void weight_transposed(const Floats* u, Floats* g) {
    const Floats sum_a = (u[1] + u[2]) * over_a, sum_b = (u[3] + u[4]) * over_b;
    g[0] = u[0] * (1 / (aa * bb)) + sum_a + sum_b;
    g[1] = (u[1] - u[2]) * (a * over_a) + (u[3] - u[4]) * (b * over_b);
    g[2] = u[5] + aa * sum_a + bb * sum_b;
  }

  static SD_INLINE void output_transposed(const Floats* y, Floats* m) {
    const Floats even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3];
    const Floats even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
    m[0] = y[0];
    m[1] = even_a + a * odd_a;
    m[2] = even_a - a * odd_a;
    m[3] = even_b + b * odd_b;
    m[4] = even_b - b * odd_b;
    m[5] = y[3];
  }
};

// Winograd F(2, 3), at 0, 1, -1 and infinity: 16 products, for maps that would leave most of a larger tile empty.
struct Winograd3Small {
  static constexpr int kTaps = 3, kIn = 4, kPoints = 4, kOut = 2, kStep = 2;

  static SD_INLINE void input(const Floats* d, Floats* t) {
    t[0] = d[0] - d[2];
    t[1] = d[2] + d[1];
    t[2] = d[2] - d[1];
    t[3] = d[3] - d[1];
  }

  static SD_INLINE void weight(const Floats* g, Floats* u) {
    u[0] = g[0];
    u[1] = (g[0] + g[2] + g[1]) * 0.5f;
    u[2] = (g[0] + g[2] - g[1]) * 0.5f;
    u[3] = g[2];
  }

  static SD_INLINE void output(const Floats* m, Floats* y) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[3] + m[1] - m[2];
  }
};

// Three taps at stride 2, split by phase: 81 products in 2-D, where the direct sum has 144. The outer taps meet the
// even inputs, in Winograd F(4, 2) at 0, 1, -1, c and infinity. The middle tap meets the odd inputs as they are.
struct Winograd3Stride2 {
  static constexpr int kTaps = 3, kIn = 9, kPoints = 9, kOut = 4, kStep = 8;
  static constexpr float c = 0.5f;

  static SD_INLINE void input(const Floats* d, Floats* t) {
    const Floats gap = d[6] - d[2], lower = d[4] - c * d[2], upper = d[6] - c * d[4];
    t[0] = gap + c * (d[0] - d[4]);
    t[1] = upper + lower;
    t[2] = upper - lower;
    t[3] = gap;
    t[4] = d[8] - d[4] - c * gap;
    for (int i = 0; i < 4; ++i) t[5 + i] = d[2 * i + 1];
  }

  static SD_INLINE void weight(const Floats* g, Floats* u) {
    u[0] = g[0] * (1 / c);
    u[1] = (g[0] + g[2]) * (1 / (2 * (1 - c)));
    u[2] = (g[2] - g[0]) * (1 / (2 * (1 + c)));
    u[3] = (g[0] + c * g[2]) * (1 / (c * c * c - c));
    u[4] = g[2];
    for (int i = 0; i < 4; ++i) u[5 + i] = g[1];
  }

  static SD_INLINE void output(const Floats* m, Floats* y) {
    const Floats sum = m[1] + m[2], gap = m[1] - m[2];
    y[0] = m[5] + m[0] + sum + m[3];
    y[1] = m[6] + gap + c * m[3];
    y[2] = m[7] + sum + c * c * m[3];
    y[3] = m[8] + m[4] + gap + c * c * c * m[3];
  }

  static SD_INLINE void weight_transposed(const Floats* u, Floats* g) {
    const Floats plus = u[1] * (1 / (2 * (1 - c))), minus = u[2] * (1 / (2 * (1 + c)));
    const Floats at_c = u[3] * (1 / (c * c * c - c));
    g[0] = u[0] * (1 / c) + plus - minus + at_c;
    g[1] = (u[5] + u[6]) + (u[7] + u[8]);
    g[2] = u[4] + plus + minus + c * at_c;
  }

  static SD_INLINE void output_transposed(const Floats* y, Floats* m) {
    const Floats even = y[0] + y[2], odd = y[1] + y[3];
    m[0] = y[0];
    m[1] = even + odd;
    m[2] = even - odd;
    m[3] = y[0] + c * (y[1] + c * (y[2] + c * y[3]));
    m[4] = y[3];
    for (int i = 0; i < 4; ++i) m[5 + i] = y[i];
  }
};

// The transpose of three taps at stride 2 and padding 1, given the taps in reverse. The middle tap makes the even
// outputs and the outer taps the odd ones, so this is the algorithm above with its phases apart.
struct Winograd3Stride2Transposed {
  using Forward = Winograd3Stride2;
  static constexpr int kTaps = 3, kIn = 5, kPoints = 9, kOut = 8, kStep = 4;

  static SD_INLINE void input(const Floats* d, Floats* t) {
    const Floats doubled[9] = {d[0], d[0], d[1], d[1], d[2], d[2], d[3], d[3], d[4]};
    Forward::input(doubled, t);
  }

  static SD_INLINE void weight(const Floats* g, Floats* u) { Forward::weight(g, u); }

  static SD_INLINE void output(const Floats* m, Floats* y) {
    constexpr float c = Forward::c;
    const Floats sum = m[1] + m[2], gap = m[1] - m[2];
    for (int i = 0; i < 4; ++i) y[2 * i] = m[5 + i];
    y[1] = m[0] + sum + m[3];
    y[3] = gap + c * m[3];
    y[5] = sum + c * c * m[3];
    y[7] = m[4] + gap + c * c * c * m[3];
  }
};

// One tap: nothing to transform.
template <int kStride>
struct Pointwise {
  static constexpr int kTaps = 1, kIn = 1, kPoints = 1, kOut = 1, kStep = kStride;
  static SD_INLINE void input(const Floats* d, Floats* t) { t[0] = d[0]; }
  static SD_INLINE void weight(const Floats* g, Floats* u) { u[0] = g[0]; }
  static SD_INLINE void output(const Floats* m, Floats* y) { y[0] = m[0]; }
  static SD_INLINE void weight_transposed(const Floats* u, Floats* g) { g[0] = u[0]; }
  static SD_INLINE void output_transposed(const Floats* y, Floats* m) { m[0] = y[0]; }
};

// Applies one 1-D transform down the columns of a tile, then another along its lines.
template <int kFromY, int kToY, void (*kDown)(const Floats*, Floats*), int kFromX = kFromY, int kToX = kToY,
          void (*kAlong)(const Floats*, Floats*) = kDown, class Read, class Write>
SD_INLINE void transform_tile(Read read, Write write) {
  Floats half[kToY][kFromX];
  SD_UNROLL
  for (int x = 0; x < kFromX; ++x) {
    Floats column[kFromY], result[kToY];
    SD_UNROLL
    for (int y = 0; y < kFromY; ++y) column[y] = read(y, x);
    kDown(column, result);
    SD_UNROLL
    for (int y = 0; y < kToY; ++y) half[y][x] = result[y];
  }
  SD_UNROLL
  for (int y = 0; y < kToY; ++y) {
    Floats result[kToX];
    kAlong(half[y], result);
    SD_UNROLL
    for (int x = 0; x < kToX; ++x) write(y, x, result[x]);
  }
}

}  // namespace structdrop
