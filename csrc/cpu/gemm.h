// The matrix products at each point of a tile algorithm. The right operand comes in panels of (depth, columns).
#pragma once

#include <type_traits>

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
constexpr int kPanel = kKernelVectors * kLanes;  // columns of a panel; the last one may have fewer vectors
constexpr int kSlab = 64;                        // output channels between two output transforms
constexpr int kDepthStep = 4;                    // `multiply` takes depths that are multiples of this

// An odd number of cache lines, so that rows this far apart do not compete for cache sets.
constexpr int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

template <class T>
struct Matrix {
  T* data;
  int64_t pitch;
};

// The steps of the depth at which one call's rows may differ from zero. Without a list, all of them.
struct Kept {
  const int32_t* steps = nullptr;
  int64_t count = 0;  // a multiple of kDepthStep
};

// Calls `use` with `count`, from 1 to kMost, as a constant.
template <int kMost, class Use>
SD_INLINE void with_count(int64_t count, Use use) {
  if (count >= kMost) return use(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_count<kMost - 1>(count, use);
}

template <int kRows, int kVectors>
struct Sums {
  Floats values[kRows][kVectors] = {};

  // Adds the outer product of left(0), left(1), ... and the vectors at `right`.
  template <class Left>
  SD_INLINE void add(Left left, const float* right) {
    Floats b[kVectors];
    SD_UNROLL
    for (int j = 0; j < kVectors; ++j) b[j] = load<Floats>(right + j * kLanes);
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats a = splat<Floats>(left(i));
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j) add_product(values[i][j], a, b[j]);
    }
  }

  SD_INLINE void write(Matrix<float> c) const {
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      SD_UNROLL
      for (int j = 0; j < kVectors; ++j) store(c.data + i * c.pitch + j * kLanes, values[i][j]);
    }
  }
};

// The depth of a product: `count` runs of `length` steps, which start at these offsets in each row.
struct Runs {
  const int64_t* offsets;
  int64_t count, length;
};

// c = a (kRows x depth) * panel. Meanwhile it prefetches the next rows of `a`, and depth / 4 lines from `soon` on.
template <int kRows, int kVectors>
SD_INLINE void multiply_rows(Matrix<const float> a, const float* panel, Runs runs, Kept kept, Matrix<float> c,
                             const float* soon) {
  constexpr int kWidth = kVectors * kLanes;
  Sums<kRows, kVectors> sums;
  for (int64_t run = 0; run < runs.count; ++run) {
    const float* rows[kRows];
    SD_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = a.data + runs.offsets[run] + i * a.pitch;
    const float* next_rows = beyond(rows[0], kRows * a.pitch);
    const auto fetch = [&]() SD_LAMBDA {
      asm("" : "+r"(soon), "+r"(next_rows));
      prefetch<kToL2>(soon, 0), prefetch(next_rows, 0), prefetch(next_rows, 12);
      soon = beyond(soon, 16), next_rows = beyond(next_rows, 28);
    };
    if (kept.steps) {
      for (int64_t n = 0; n < kept.count; n += kDepthStep) {
        fetch();
        SD_UNROLL
        for (int k = 0; k < kDepthStep; ++k) {
          const int64_t at = kept.steps[n + k];
          sums.add([&](int i) SD_LAMBDA { return rows[i][at]; }, panel + at * kWidth);
        }
      }
      panel += runs.length * kWidth;
      continue;
    }
    for (int64_t at = 0; at < runs.length; at += kDepthStep) {
      asm("" : "+r"(at));  // or GCC gives each of the loads below its own offset, and spills those
      fetch();
      SD_UNROLL
      for (int k = 0; k < kDepthStep; ++k, panel += kWidth)
        sums.add([&](int i) SD_LAMBDA { return rows[i][at + k]; }, panel);
    }
  }
  sums.write(c);
}

// c (rows x columns) = a (rows x depth) * panels. `kept` is null, or has an entry for each row; rows with the same one
// are neighbours, kKernelRows or more. The next panel is fetched during this one.
__attribute__((noinline)) inline void multiply(Matrix<const float> a, int64_t rows, const float* panel, Runs runs,
                                               int64_t columns, const Kept* kept, Matrix<float> c) {
  const int64_t depth = runs.count * runs.length, calls = ceil_div(rows, kKernelRows), taller = rows % calls;
  for (int64_t column = 0; column < columns; column += kPanel) {
    with_count<kKernelVectors>((columns - column) / kLanes, [&](auto vectors) SD_LAMBDA {
      const int64_t size = depth * vectors() * kLanes;
      for (int64_t call = 0, row = 0, fetched = 0, least = rows / calls; call < calls;
           row += least + (call++ < taller)) {
        with_count<kKernelRows>(least + (call < taller), [&](auto height) SD_LAMBDA {
          const bool listed = kept && kept[row].steps == kept[row + height() - 1].steps;
          multiply_rows<height(), decltype(vectors)::value>({a.data + row * a.pitch, a.pitch}, panel, runs,
                                                            listed ? kept[row] : Kept{},
                                                            {c.data + row * c.pitch + column, c.pitch},
                                                            beyond(panel, size + fetched));
        });
        fetched = std::min(fetched + 4 * depth, size - 4 * depth);
      }
      panel += size;
    });
  }
}

// c (rows x columns) = the transpose of a (depth x rows) * one panel (depth x columns).
// Meanwhile it prefetches the operands of the next point, which lie `a_ahead` and `b_ahead` floats further.
__attribute__((noinline)) inline void multiply_transposed(Matrix<const float> a, int64_t rows, Matrix<const float> b,
                                                          int64_t depth, int64_t columns, Matrix<float> c,
                                                          int64_t a_ahead, int64_t b_ahead) {
  with_count<kKernelVectors>(columns / kLanes, [&](auto vectors) SD_LAMBDA {
    for (int64_t row = 0, call = 0; row < rows; row += kKernelRows, ++call) {
      with_count<kKernelRows>(rows - row, [&](auto height) SD_LAMBDA {
        Sums<height(), decltype(vectors)::value> sums;
        const float *left = a.data + row, *right = b.data;
        // Each call fetches one line of every step: first those of the panel, then those of `a`.
        const int64_t b_lines = ceil_div(columns, 16);
        const float* soon = call < b_lines ? beyond(b.data, b_ahead + 16 * call)
                                           : beyond(a.data, a_ahead + std::min(16 * (call - b_lines), rows - 1));
        const int64_t soon_pitch = call < b_lines ? b.pitch : a.pitch;
        const auto step = [&](int64_t k) SD_LAMBDA {
          prefetch<kToL2>(soon, k * soon_pitch);
          sums.add([&](int i) SD_LAMBDA { return left[k * a.pitch + i]; }, right + k * b.pitch);
        };
        for (int64_t pairs = depth / 2; pairs; --pairs) {
          asm("" : "+r"(left), "+r"(right), "+r"(soon));
          step(0), step(1);
          left += 2 * a.pitch, right += 2 * b.pitch, soon = beyond(soon, 2 * soon_pitch);
        }
        if (depth % 2) step(0);
        sums.write({c.data + row * c.pitch, c.pitch});
      });
    }
  });
}

}  // namespace structdrop
