// From a chunk's logits into the running mean, variance and entropy of their softmax, in one pass. Lanes are cells.
// `add_samples` in structdrop_fast/mc/_reduce/moments.py defines it.
#include <cmath>

#include "between.h"
#include "moments.h"
#include "runtime.h"
#include "simd.h"

namespace structdrop {

namespace {

constexpr float kUnderflow = -87;  // e to any lower power is taken as 0

// e^x in float32 for kUnderflow <= x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. A NaN stays one.
template <class V>
SD_INLINE V exponential(V x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const V shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first of them short
  V series = splat<V>(1.f / 5040);
  for (const float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) series = series * r + 1 / factorial;
  return series * (V)(((Vec<uint32_t, sizeof(V) / 4>)shifted + 127u) << 23);
}

constexpr int64_t kCellsAtOnce = 16 * kLanes;

// Writes the softmax of one sample's classes over them, and returns its entropy.
SD_INLINE Floats softmax(Floats* x, int64_t classes) {
  Floats most = x[0], total{}, weighted{};
  for (int64_t c = 1; c < classes; ++c) most = at_least(most, x[c]);
  for (int64_t c = 0; c < classes; ++c) {
    const Floats power = x[c] - most, floor = splat<Floats>(kUnderflow), kept = at_least(power, floor);
    x[c] = power < floor ? Floats{} : exponential(kept);
    total += x[c];
    weighted += x[c] * kept;
  }
  const Floats share = 1 / total;
  for (int64_t c = 0; c < classes; ++c) x[c] *= share;
  for (int lane = 0; lane < kLanes; ++lane) total[lane] = std::log(total[lane]);
  return total - weighted * share;
}

// Deviations from the mean of the earlier samples, or at first from sample 0.
struct ClassSums {
  double centre[kLanes], total[kLanes], squares[kLanes];
};

// The logits of one cell of the full map, from a small one with its classes last. `to` has room for whole vectors.
SD_INLINE void resize_cell(const Moments& job, const float* map, const Between (&at)[3], float* to) {
  for (int64_t c = 0; c < job.classes; c += kLanes) {
    const auto cell = [&](int64_t z, int64_t y, int64_t x) SD_LAMBDA {
      return load_some(map + ((z * job.small[1] + y) * job.small[2] + x) * job.classes + c, job.classes - c);
    };
    const auto column = [&](int64_t x) SD_LAMBDA {
      const auto plane = [&](int64_t z)
                             SD_LAMBDA { return mix(cell(z, at[1].low, x), cell(z, at[1].high, x), at[1].share); };
      return job.small[0] == job.size[0] ? plane(at[0].low) : mix(plane(at[0].low), plane(at[0].high), at[0].share);
    };
    store(to + c, mix(column(at[2].low), column(at[2].high), at[2].share));
  }
}

void add_cells(const Moments& job, int64_t row, int64_t cell, Floats* p, ClassSums* sums) {
  const int64_t lanes = std::min<int64_t>(kLanes, job.cells - cell), classes = job.classes;
  const int64_t first = row * classes * job.cells + cell;
  int64_t offsets[kLanes];  // spare lanes repeat the last cell
  Between between[kLanes][3];
  thread_local Scratch<float> scratch;
  float* const resized = job.mode ? scratch.get((classes + 1) * kLanes) : nullptr;
  for (int lane = 0; lane < kLanes; ++lane) {
    int64_t own = cell + std::min<int64_t>(lane, lanes - 1);
    offsets[lane] = resized ? lane * classes : own * job.steps[3];
    for (int a = 2; resized && a >= 0; own /= job.size[a--])
      between[lane][a] = Between(own % job.size[a], job.small[a], job.size[a], Input::Mode(job.mode));
  }

  double entropies[kLanes] = {};
  for (int64_t sample = 0; sample < job.samples; ++sample) {
    const float* const map = job.logits + sample * job.steps[0] + row * job.steps[1];
    for (int lane = 0; resized && lane < kLanes; ++lane) resize_cell(job, map, between[lane], resized + offsets[lane]);
    for (int64_t c = 0; c < classes; ++c) {
      const float* const from = resized ? resized + c : map + c * job.steps[2];
      Floats x;
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = load<float>(from + offsets[lane]);
      p[c] = x;
    }
    const Floats entropy = softmax(p, classes);
    for (int lane = 0; lane < kLanes; ++lane) entropies[lane] += entropy[lane];
    for (int64_t c = 0; c < classes && sample == 0; ++c) {
      sums[c] = {};
      for (int64_t lane = 0; lane < lanes; ++lane)
        sums[c].centre[lane] = job.earlier ? job.mean[first + c * job.cells + lane] : p[c][lane];
    }
    for (int64_t c = 0; c < classes; ++c) {
      const float* const values = reinterpret_cast<const float*>(p + c);
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const double deviation = values[lane] - sums[c].centre[lane];
        sums[c].total[lane] += deviation;
        sums[c].squares[lane] += deviation * deviation;
      }
    }
  }

  const double share = 1.0 / double(job.earlier + job.samples);
  for (int64_t c = 0; c < classes; ++c) {
    for (int64_t lane = 0, at = first + c * job.cells; lane < lanes; ++lane, ++at) {
      job.mean[at] = sums[c].centre[lane] + sums[c].total[lane] * share;
      job.squares[at] += sums[c].squares[lane] - sums[c].total[lane] * sums[c].total[lane] * share;
    }
  }
  for (int64_t lane = 0; lane < lanes; ++lane) job.entropies[row * job.cells + cell + lane] += entropies[lane];
}

}  // namespace

SD_EXPORT int sd_add_softmax(const Moments* job, int64_t threads) {
  const int64_t spans = ceil_div(job->cells, kCellsAtOnce);
  return parallel_for(job->rows * spans, threads, [&](int64_t item) {
    thread_local Scratch<float> probabilities;
    thread_local Scratch<ClassSums> sums;
    Floats* const p = reinterpret_cast<Floats*>(probabilities.get(job->classes * kLanes));
    ClassSums* const memory = sums.get(job->classes);
    const int64_t first = item % spans * kCellsAtOnce, last = std::min(first + kCellsAtOnce, job->cells);
    for (int64_t cell = first; cell < last; cell += kLanes) add_cells(*job, item / spans, cell, p, memory);
  });
}

}  // namespace structdrop
