// What every kernel and launcher of the CUDA library needs.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "../common/mask.h"

#define SD_EXPORT extern "C" __attribute__((visibility("default")))
#define SD_DEVICE __device__ __forceinline__
#define SD_ROLLED _Pragma("unroll 1")  // where unrolling would only cost registers and build time

namespace structdrop {

constexpr int kThreads = 256;  // in every block

SD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SD_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
SD_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
SD_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// Queues a kernel on the current device. It neither waits nor allocates, so a graph can capture it.
template <class Job>
cudaError_t launch(void (*kernel)(Job), int64_t blocks, Job job, cudaStream_t stream) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&job};
  return cudaLaunchKernel<void(Job)>(kernel, dim3(unsigned(blocks)), dim3(kThreads), arguments, 0, stream);
}

}  // namespace structdrop
