// As much of CUDA as csrc/cuda uses, on the host, for tests under sanitizers.
//
// Each thread of a block is a fiber that runs until it ends or reaches a barrier. Blocks, and the threads between two
// barriers, run in a shuffled order, so code that needs a barrier it lacks gives wrong results.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#define CUDART_VERSION 12040
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 {
  unsigned x;
  explicit dim3(unsigned count = 0) : x(count) {}
};

enum cudaError_t { cudaSuccess = 0, cudaErrorInvalidConfiguration = 9, cudaErrorInvalidResourceHandle = 400 };
using cudaStream_t = struct CUstream_st*;

inline dim3 threadIdx, blockIdx;

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint32_t(uint64_t{a} * b >> 32); }
inline int __popc(uint32_t word) { return __builtin_popcount(word); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf(x) std::exp(x)  // glibc declares a function of this name
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
template <class T>
void atomicAdd(T* to, T value) { *to += value; }

inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 12060, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "invalid resource handle";
}

namespace host {

constexpr uintptr_t kStream = 0x5EED;  // the only valid one
constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  ucontext_t context;
  void* stack = nullptr;
  bool ended = false;
};

inline Fiber fibers[1024];
inline ucontext_t scheduler;
inline const void* scheduler_stack;
inline size_t scheduler_bytes;
inline std::function<void()> body;
inline std::mt19937 shuffler;

// Unlike swapcontext, this pair is not intercepted by ASan, which would clear a stack's red zones at each switch.
__attribute__((noinline)) inline void transfer(ucontext_t& from, const ucontext_t& to) {
  volatile bool returned = false;
  getcontext(&from);
  if (returned) return;
  returned = true;
  setcontext(&to);
}

inline void yield() {
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_bytes);
  transfer(fibers[threadIdx.x].context, scheduler);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

inline void serve() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_bytes);
  for (;; yield()) {
    body();
    fibers[threadIdx.x].ended = true;
  }
}

// Runs a thread up to its next barrier, and says whether it ended instead.
inline bool resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (!fiber.stack) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack = std::malloc(kStackBytes), 0, kStackBytes};
    makecontext(&fiber.context, serve, 0);
  }
  fiber.ended = false;
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, fiber.stack, kStackBytes);
  transfer(scheduler, fiber.context);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
  return fiber.ended;
}

inline std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0u);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

// The blocks to run: all, or for a grid too large for the host the last few, if the environment says how many.
inline std::vector<unsigned> blocks_of(unsigned grid) {
  const char* const last = std::getenv("HOST_CUDA_LAST_BLOCKS");
  std::vector<unsigned> blocks = shuffled(last ? std::min<unsigned>(grid, std::atoi(last)) : grid);
  for (unsigned& block : blocks) block = grid - 1 - block;
  return blocks;
}

template <class Job>
void call(void (*kernel)(Job), const void* job) { kernel(*static_cast<const Job*>(job)); }

inline void run_block(unsigned threads) {
  for (unsigned ended = 0; ended < threads;) {
    for (const unsigned thread : shuffled(threads)) ended += resume(thread);
    if (ended != 0 && ended != threads) {
      std::fprintf(stderr, "only some threads of block %u reached a barrier\n", blockIdx.x);
      std::abort();
    }
  }
}

}  // namespace host

inline void __syncthreads() { host::yield(); }

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  if (uintptr_t(stream) != host::kStream) return cudaErrorInvalidResourceHandle;
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  host::body = [=] { host::call(kernel, arguments[0]); };
  for (const unsigned number : host::blocks_of(grid.x)) {
    blockIdx.x = number;
    host::run_block(block.x);
  }
  return cudaSuccess;
}
