// Vectors of the width that this build's instruction set has, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../common/philox.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// Tests override the width, to run the logic of wide builds on any machine.
#ifndef SD_VECTOR_BYTES
#if defined(__AVX512F__)
#define SD_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define SD_VECTOR_BYTES 32
#else
#define SD_VECTOR_BYTES 16
#endif
#endif

namespace structdrop {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vec = typename VectorOf<T, N>::type;

constexpr int kLanes = SD_VECTOR_BYTES / 4;
using Floats = Vec<float, kLanes>;
using Words = Vec<uint32_t, kLanes>;

template <class V>
SD_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
SD_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// A store that does not first read the line into the cache, where the CPU has one. `to` is aligned to a vector.
SD_INLINE void stream(float* to, Floats v) {
#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

// Makes this thread's `stream` stores visible to the others.
SD_INLINE void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Subtracting zero changes nothing, not even -0, so this compiles to a broadcast.
template <class V, class T>
SD_INLINE V splat(T value) {
  return value - V{};
}

// max(v, floor) that keeps a NaN, as torch.relu does. A floor of -infinity changes nothing.
template <class V>
SD_INLINE V at_least(V v, V floor) {
  return floor > v ? floor : v;
}

template <int... I>
SD_INLINE Vec<uint32_t, sizeof...(I)> lane_bits(std::integer_sequence<int, I...>) {
  return Vec<uint32_t, sizeof...(I)>{(1u << I)...};
}

// Lane i holds the one bit first + i.
template <int N>
SD_INLINE Vec<uint32_t, N> lane_bits(int first) {
  return lane_bits(std::make_integer_sequence<int, N>{}) << first;
}

// Zeroes the lanes where `dropped` is not zero.
template <int N>
SD_INLINE Vec<float, N> zero_where(Vec<uint32_t, N> dropped, Vec<float, N> v) {
  return (Vec<float, N>)((Vec<int32_t, N>)v & (dropped == 0));
}

template <int N>
SD_INLINE Vec<double, N> zero_where(Vec<uint32_t, N> dropped, Vec<double, N> v) {
  return (Vec<double, N>)((Vec<int64_t, N>)v & __builtin_convertvector(dropped == 0, Vec<int64_t, N>));
}

// A vector of Philox words. x86 multiplies only the even lanes to 64 bits, so each product takes two halves.
struct VectorLanes {
  using Word = Words;

#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define SD_X86(name) _mm512_##name
  using Native = __m512i;
  static SD_INLINE bool any(Word a) { return _mm512_test_epi32_mask((Native)a, (Native)a) != 0; }
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)
#define SD_X86(name) _mm256_##name
  using Native = __m256i;
  static SD_INLINE bool any(Word a) { return !_mm256_testz_si256((Native)a, (Native)a); }
#else
#if SD_VECTOR_BYTES == 16 && defined(__SSE2__)
#define SD_X86(name) _mm_##name
  using Native = __m128i;
#endif
  static SD_INLINE bool any(Word a) {
    uint32_t all = 0;
    for (int i = 0; i < kLanes; ++i) all |= a[i];
    return all != 0;
  }
#endif

  static SD_INLINE void multiply(Word a, uint32_t b, Word& high, Word& low) {
#ifdef SD_X86
    const Native factor = (Native)splat<Word>(b);
    const Floats first = (Floats)SD_X86(mul_epu32)(SD_X86(unpacklo_epi32)((Native)a, (Native)a), factor);
    const Floats second = (Floats)SD_X86(mul_epu32)(SD_X86(unpackhi_epi32)((Native)a, (Native)a), factor);
    low = (Word)SD_X86(shuffle_ps)(first, second, 0x88);
    high = (Word)SD_X86(shuffle_ps)(first, second, 0xDD);
#undef SD_X86
#else
    const auto product = __builtin_convertvector(a, Vec<uint64_t, kLanes>) * uint64_t{b};
    low = __builtin_convertvector(product, Word);
    high = __builtin_convertvector(product >> 32, Word);
#endif
  }
};

}  // namespace structdrop
