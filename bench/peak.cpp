// Multiplies and adds in registers, as fast as this CPU can.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;  // enough independent sums to hide their latency
typedef float Floats __attribute__((vector_size(4 * kLanes)));

extern "C" float multiply(int64_t count, int threads) {
  float total = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(+ : total)
  for (int part = 0; part < 256; ++part) {
    Floats sums[kChains];
    const Floats factor = Floats{} + 1 / (part + 2.0f);
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = factor + float(i);
    for (int64_t step = count / (256 * kChains * kLanes); step > 0; --step) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
#pragma GCC unroll 12
    for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    for (int lane = 0; lane < kLanes; ++lane) total += sums[0][lane];
  }
  return total;
}
