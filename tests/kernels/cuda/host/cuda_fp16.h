// CUDA's float16 conversions, on the host.
#pragma once

#include <cstdint>
#include <cstring>

struct __half { _Float16 value; };
struct __half2 { __half low, high; };

inline __half __ushort_as_half(uint16_t bits) {
  __half half;
  std::memcpy(&half, &bits, sizeof(half));
  return half;
}
inline float __half2float(__half half) { return half.value; }
inline __half2 __floats2half2_rn(float low, float high) { return {{_Float16(low)}, {_Float16(high)}}; }
