// Vectors of the four dtypes, and arithmetic that rounds as the reference does.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "launch.cuh"

namespace structdrop {

constexpr int kVectorBytes = 16;

// The type that a dtype is computed in.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The compiler never fuses these into one rounding.
SD_DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
SD_DEVICE double times(double a, double b) { return __dmul_rn(a, b); }

template <class To, class From>
SD_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class Access>
SD_DEVICE void store_whole(Access* to, Access value) {
  *to = value;
}

#ifdef __CUDA_ARCH__
// Left to itself, nvcc splits these into 32-bit stores.
SD_DEVICE void store_whole(uint4* to, uint4 v) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

SD_DEVICE void store_whole(uint2* to, uint2 v) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(v.x), "r"(v.y) : "memory");
}
#endif

// N values that move in one access. They are held as whole registers, so half types stay in pairs.
template <class T, int N>
struct Vector {
  using Real = RealOf<T>;
  static constexpr int kBytes = N * sizeof(T);
  static constexpr bool kHalf = std::is_same_v<T, __half>, kBrain = std::is_same_v<T, __nv_bfloat16>;
  using Part = std::conditional_t<sizeof(T) != 2, T, std::conditional_t<N == 1, uint16_t, uint32_t>>;
  using Access = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, Part>>;

  Part parts[kBytes / sizeof(Part)];

  static SD_DEVICE Vector load(const T* from) {
    const Access access = *reinterpret_cast<const Access*>(from);
    return bit_cast<Vector>(access);
  }

  SD_DEVICE void store(T* to) const { store_whole(reinterpret_cast<Access*>(to), bit_cast<Access>(*this)); }

  SD_DEVICE Real operator[](int i) const {
    if constexpr (kBrain) return bit_cast<float>(i % 2 ? parts[i / 2] & 0xFFFF0000u : uint32_t{parts[i / 2]} << 16);
    else if constexpr (kHalf) return __half2float(__ushort_as_half(uint16_t(parts[i / 2] >> (i % 2 * 16))));
    else return parts[i];
  }

  static SD_DEVICE Vector rounded(const Real (&values)[N]) {
    Vector vector;
    SD_UNROLL
    for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
      const Real low = values[i], high = values[(i + 1) % N];
      if constexpr (kBrain) vector.parts[i / 2] = Part(bit_cast<uint32_t>(__floats2bfloat162_rn(low, high)));
      else if constexpr (kHalf) vector.parts[i / 2] = Part(bit_cast<uint32_t>(__floats2half2_rn(low, high)));
      else vector.parts[i] = low;
    }
    return vector;
  }
};

}  // namespace structdrop
