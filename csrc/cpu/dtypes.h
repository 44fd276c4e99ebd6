// Reading and writing N values of each dtype. Half types are computed in float and rounded to nearest, ties to even.
#pragma once

#include "simd.h"

namespace structdrop {

template <class T>
struct Plain {
  using Stored = T;
  using Real = T;
  template <int N>
  static SD_INLINE Vec<T, N> read(const T* from) {
    return load<Vec<T, N>>(from);
  }
  template <int N>
  static SD_INLINE void write(T* to, Vec<T, N> v) {
    store(to, v);
  }
};

template <int N>
SD_INLINE Vec<uint32_t, N> read_halves(const uint16_t* from) {
  return __builtin_convertvector(load<Vec<uint16_t, N>>(from), Vec<uint32_t, N>);
}

template <int N>
SD_INLINE void write_halves(uint16_t* to, Vec<uint32_t, N> bits) {
  store(to, __builtin_convertvector(bits, Vec<uint16_t, N>));
}

struct BFloat16 {
  using Stored = uint16_t;
  using Real = float;
  template <int N>
  static SD_INLINE Vec<float, N> read(const uint16_t* from) {
    return (Vec<float, N>)(read_halves<N>(from) << 16);
  }
  template <int N>
  static SD_INLINE void write(uint16_t* to, Vec<float, N> v) {
    using Bits = Vec<uint32_t, N>;
    const Bits bits = (Bits)v, rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
    write_halves<N>(to, v == v ? rounded : splat<Bits>(0x7FC0u));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Real = float;

  template <int N>
  static SD_INLINE Vec<float, N> read(const uint16_t* from) {
#ifdef __AVX512F__
    if constexpr (N == 16) return _mm512_cvtph_ps(load<__m256i>(from));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return _mm256_cvtph_ps(load<__m128i>(from));
    if constexpr (N == 1) return Vec<float, 1>{_cvtsh_ss(load<uint16_t>(from))};
#endif
    using Bits = Vec<uint32_t, N>;
    using Reals = Vec<float, N>;
    const Bits half = read_halves<N>(from), magnitude = half & 0x7FFFu;
    const Bits normal = (magnitude << 13) + ((127u - 15u) << 23), not_finite = (magnitude << 13) | 0x7F800000u;
    const Bits subnormal = (Bits)(__builtin_convertvector((Vec<int32_t, N>)magnitude, Reals) * 0x1p-24f);
    const Bits bits = magnitude < 0x400u ? subnormal : (magnitude < 0x7C00u ? normal : not_finite);
    return (Reals)(bits | ((half & 0x8000u) << 16));
  }

  template <int N>
  static SD_INLINE void write(uint16_t* to, Vec<float, N> v) {
#ifdef __AVX512F__
    if constexpr (N == 16) return store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
    if constexpr (N == 1) return store(to, uint16_t(_cvtss_sh(v[0], _MM_FROUND_TO_NEAREST_INT)));
#endif
    using Bits = Vec<uint32_t, N>;
    const Bits magnitude = (Bits)v & 0x7FFFFFFFu;
    const Bits normal = (magnitude - ((127u - 15u) << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as half's subnormals are, so the addition does the rounding.
    const Bits subnormal = (Bits)((Vec<float, N>)magnitude + 0.5f) - 0x3F000000u;
    const Bits not_finite = magnitude > 0x7F800000u ? splat<Bits>(0x7E00u) : splat<Bits>(0x7C00u);
    const Bits half = magnitude < 0x38800000u ? subnormal : (magnitude < 0x47800000u ? normal : not_finite);
    write_halves<N>(to, half | (((Bits)v >> 16) & 0x8000u));
  }
};

}  // namespace structdrop
