// What a build says about itself and the machine.
#include "runtime.h"
#include "simd.h"

namespace structdrop {

// 0 for the baseline, 1 for AVX2 and 2 for AVX-512. Only the baseline build is safe to ask.
SD_EXPORT int sd_best_instruction_set() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;  // every such CPU has F16C too
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

SD_EXPORT int sd_is_threaded() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

// The vector generator on one counter, in place, for checks against known answers.
SD_EXPORT int sd_philox(uint32_t* words, uint64_t seed) {
  Words counter[4];
  for (int i = 0; i < 4; ++i) counter[i] = splat<Words>(words[i]);
  philox<VectorLanes>(counter, seed);
  for (int i = 0; i < 4; ++i) words[i] = counter[i][kLanes - 1];
  return kOk;
}

}  // namespace structdrop
