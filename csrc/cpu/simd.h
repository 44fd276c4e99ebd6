// Vectors of the width that this build's instruction set has, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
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

// The first `count` floats of a vector, or all of it if that is kLanes or more. A load fills up with zeros.
SD_INLINE Floats load_some(const float* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load<Floats>(from);
#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  return _mm256_maskload_ps(from, (__m256i)(Vec<int32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
#else
  Floats v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
#endif
}

SD_INLINE void store_some(float* to, Floats v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), v);
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)  // AMD's masked store is slower than these
  __m128 part = _mm256_castps256_ps128(v);
  if (count & 4) store(to, part), part = _mm256_extractf128_ps(v, 1), to += 4;
  if (count & 2)
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), (__m128i)part), part = _mm_movehl_ps(part, part), to += 2;
  if (count & 1) store(to, part[0]);
#else
  std::memcpy(to, &v, count * sizeof(float));
#endif
}

// Combines all the lanes of a vector, half by half.
template <class V, class Combine>
SD_INLINE auto reduce_lanes(V v, Combine combine) {
  using T = std::decay_t<decltype(v[0])>;
  if constexpr (sizeof v == 4 * sizeof(T)) {
    return T(combine(combine(v[0], v[2]), combine(v[1], v[3])));
  } else {
    Vec<T, sizeof v / sizeof(T) / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return reduce_lanes(combine(halves[0], halves[1]), combine);
  }
}

// An address that may lie outside every buffer, and so is only for prefetching.
SD_INLINE const float* beyond(const float* here, int64_t floats) {
  return reinterpret_cast<const float*>(reinterpret_cast<uintptr_t>(here) + floats * sizeof(float));
}

constexpr int kToL1 = 3, kToL2 = 2;

template <int kLocality = kToL1>
SD_INLINE void prefetch(const float* here, int64_t ahead) {
  __builtin_prefetch(beyond(here, ahead), 0, kLocality);
}

// The first four columns of kLanes rows.
SD_INLINE void load_columns(const float* from, int64_t pitch, Floats (&columns)[4]) {
#if (SD_VECTOR_BYTES == 64 && defined(__AVX512F__)) || (SD_VECTOR_BYTES == 32 && defined(__AVX2__))
  // Each 128-bit part of a vector holds a 4x4 square of its own, and x86 shuffles all parts at once.
  const auto row = [&](int r) SD_LAMBDA { return load<__m128>(from + r * pitch); };
#if SD_VECTOR_BYTES == 64
#define SD_X86(name) _mm512_##name
  const auto rows = [&](int r) SD_LAMBDA {
    const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(row(r)), row(r + 4), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(low, row(r + 8), 2), row(r + 12), 3);
  };
#else
#define SD_X86(name) _mm256_##name
  const auto rows = [&](int r) SD_LAMBDA { return _mm256_set_m128(row(r + 4), row(r)); };
#endif
  for (int half = 0; half < 2; ++half) {
    const Floats upper = half ? SD_X86(unpackhi_ps)(rows(0), rows(1)) : SD_X86(unpacklo_ps)(rows(0), rows(1));
    const Floats lower = half ? SD_X86(unpackhi_ps)(rows(2), rows(3)) : SD_X86(unpacklo_ps)(rows(2), rows(3));
    columns[2 * half] = SD_X86(shuffle_ps)(upper, lower, 0x44);
    columns[2 * half + 1] = SD_X86(shuffle_ps)(upper, lower, 0xEE);
  }
#undef SD_X86
#else
  float square[4][kLanes];
  for (int r = 0; r < kLanes; ++r)
    for (int k = 0; k < 4; ++k) square[k][r] = load<float>(from + r * pitch + k);
  std::memcpy(columns, square, sizeof square);
#endif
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

// sum += a * b. Left to itself, GCC moves a micro-kernel's sums from register to register.
SD_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if (SD_VECTOR_BYTES == 64 && defined(__AVX512F__)) || (SD_VECTOR_BYTES == 32 && defined(__FMA__))
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// max(v, floor) that keeps a NaN, as torch.relu does. A floor of -infinity changes nothing.
template <class V>
SD_INLINE V at_least(V v, V floor) {
  return floor > v ? floor : v;
}

// For a constant bound, GCC would compare and blend.
#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
SD_INLINE Floats at_least(Floats v, Floats floor) { return _mm512_max_ps(floor, v); }
SD_INLINE Floats at_most(Floats v, Floats ceiling) { return _mm512_min_ps(ceiling, v); }
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)
SD_INLINE Floats at_least(Floats v, Floats floor) { return _mm256_max_ps(floor, v); }
SD_INLINE Floats at_most(Floats v, Floats ceiling) { return _mm256_min_ps(ceiling, v); }
#else
SD_INLINE Floats at_most(Floats v, Floats ceiling) { return ceiling < v ? ceiling : v; }
#endif

// Magnitudes as bits, which order as integers do, with infinity and then NaN above all others.
constexpr uint32_t kInfiniteBits = 0x7f800000u;
SD_INLINE Words magnitude(Floats v) { return (Words)v & 0x7fffffffu; }
SD_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }
SD_INLINE uint32_t largest_lane(Words v) {
  return reduce_lanes(v, [](auto a, auto b) SD_LAMBDA { return a > b ? a : b; });
}

// Lane i gets v[index[i]].
SD_INLINE Words permuted(Words v, Words index) {
#if SD_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return (Words)_mm512_permutexvar_epi32((__m512i)index, (__m512i)v);
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)
  return (Words)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)index);
#else
  Words result{};
  for (int i = 0; i < kLanes; ++i) result[i] = v[index[i]];
  return result;
#endif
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
