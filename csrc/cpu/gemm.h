// The matrix product at each point of a tile algorithm, and the layout of its packed weights.
#pragma once

#include "runtime.h"
#include "simd.h"

namespace structdrop {

// The micro-kernel's sums fill the vector registers, less those that one step's operands need.
#if SD_VECTOR_BYTES == 64
constexpr int kKernelRows = 6, kKernelVectors = 4;
#elif defined(__aarch64__)
constexpr int kKernelRows = 5, kKernelVectors = 4;
#else
constexpr int kKernelRows = 6, kKernelVectors = 2;
#endif
constexpr int kPanel = kKernelVectors * kLanes;  // output channels in one micro-kernel call
constexpr int kSlab = 64;                        // output channels between two output transforms

// Packed weights are (slabs, points, panels of the slab, depth, kPanel), so they are read front to back.
struct PackedLayout {
  int64_t points, depth, width;  // depth and width are the input and output channels, padded with zeros

  PackedLayout(int64_t points, int64_t in_channels, int64_t out_channels)
      : points(points), depth(round_up(in_channels, kLanes)), width(round_up(out_channels, kPanel)) {}

  int64_t size() const { return points * depth * width; }
  int64_t slabs() const { return ceil_div(width, kSlab); }
  int64_t slab_width(int64_t slab) const { return std::min<int64_t>(kSlab, width - slab * kSlab); }
  int64_t offset(int64_t slab, int64_t point) const {
    return (slab * kSlab * points + point * slab_width(slab)) * depth;
  }
};

// c (kRows x kPanel) = a (kRows x depth) * panel (depth x kPanel). Meanwhile it prefetches depth / 4 lines of `soon`.
template <int kRows>
SD_INLINE void multiply_rows(const float* a, int64_t pitch, const float* panel, int64_t depth, float* c,
                             uintptr_t soon) {
  Floats sums[kRows][kKernelVectors] = {};
  const float* rows[kRows];
  SD_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = a + i * pitch;
  for (int64_t at = 0; at < depth; at += 4, soon += 64) {
    asm("" : "+r"(at));  // or GCC gives each of the loads below its own offset, and spills those
    __builtin_prefetch(reinterpret_cast<const void*>(soon), 0, 2);
    SD_UNROLL
    for (int k = 0; k < 4; ++k, panel += kPanel) {
      Floats b[kKernelVectors];
      SD_UNROLL
      for (int j = 0; j < kKernelVectors; ++j) b[j] = load<Floats>(panel + j * kLanes);
      SD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats value = splat<Floats>(rows[i][at + k]);
        SD_UNROLL
        for (int j = 0; j < kKernelVectors; ++j) sums[i][j] += value * b[j];
      }
    }
  }
  SD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    SD_UNROLL
    for (int j = 0; j < kKernelVectors; ++j) store(c + i * kSlab + j * kLanes, sums[i][j]);
  }
}

template <int kMost>
SD_INLINE void multiply_last_rows(int64_t rows, const float* a, int64_t pitch, const float* panel, int64_t depth,
                                  float* c, uintptr_t soon) {
  if (rows == kMost) return multiply_rows<kMost>(a, pitch, panel, depth, c, soon);
  if constexpr (kMost > 1) multiply_last_rows<kMost - 1>(rows, a, pitch, panel, depth, c, soon);
}

// c (rows x width, pitch kSlab) = a (rows x depth) * one point's panels. The next panel is fetched during this one.
__attribute__((noinline)) inline void multiply(const float* a, int64_t pitch, int64_t rows, const float* panel,
                                               int64_t depth, int64_t width, float* c) {
  const int64_t panel_bytes = depth * kPanel * sizeof(float);
  for (int64_t column = 0; column < width; column += kPanel, panel += depth * kPanel) {
    const uintptr_t next = reinterpret_cast<uintptr_t>(panel) + panel_bytes;
    int64_t row = 0, fetched = 0;
    for (; row + kKernelRows <= rows; row += kKernelRows) {
      multiply_rows<kKernelRows>(a + row * pitch, pitch, panel, depth, c + row * kSlab + column, next + fetched);
      fetched = std::min(fetched + 16 * depth, panel_bytes - 16 * depth);
    }
    if (row < rows)
      multiply_last_rows<kKernelRows - 1>(rows - row, a + row * pitch, pitch, panel, depth, c + row * kSlab + column,
                                          next + fetched);
  }
}

}  // namespace structdrop
