// Philox4x32-10, and 32 Bernoulli draws from it, for host and device.
//
// `Lanes` says what a word is (one uint32_t, or a vector of them) and gives the two operations that are not operators.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SD_INLINE __host__ __device__ __forceinline__
#define SD_UNROLL _Pragma("unroll")
#elif defined(SD_QUICK_BUILD)  // for tests: the same logic in far less code
#define SD_INLINE inline
#define SD_LAMBDA
#define SD_UNROLL
#else
#define SD_INLINE inline __attribute__((always_inline))
#define SD_LAMBDA __attribute__((always_inline))
#define SD_UNROLL _Pragma("GCC unroll 16")
#endif

namespace structdrop {

constexpr int kSampleBits = 24;  // the counter's third word: the sample, then the number of the Philox call

struct OneLane {
  using Word = uint32_t;
  static SD_INLINE void multiply(Word a, uint32_t b, Word& high, Word& low) {
    const uint64_t product = uint64_t{a} * b;
    high = uint32_t(product >> 32);
    low = uint32_t(product);
  }
  static SD_INLINE bool any(Word a) { return a != 0; }
};

// Replaces the counter with its four random words.
template <class Lanes>
SD_INLINE void philox(typename Lanes::Word (&c)[4], uint64_t seed) {
  uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
  SD_UNROLL
  for (int round = 0; round < 10; ++round) {
    typename Lanes::Word high0, low0, high1, low1;
    Lanes::multiply(c[0], 0xD2511F53u, high0, low0);
    Lanes::multiply(c[2], 0xCD9E8D57u, high1, low1);
    c[0] = high1 ^ (c[1] ^ k0);
    c[1] = low1;
    c[2] = high0 ^ (c[3] ^ k1);
    c[3] = low0;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
}

// What all words of one mask have in common.
struct Stream {
  uint64_t seed;
  uint64_t threshold;  // 0 to 2^32
  uint32_t site_word;
  uint32_t wanted;  // the bits that stand for a channel; the others come back as 0
};

// Bit j is set if channel j's 32-bit number is under the threshold. Each random word holds one bit of all 32 numbers,
// most significant first, and halves the ties: about three of the eight calls decide a vector of words.
template <class Lanes, class Word = typename Lanes::Word>
SD_INLINE Word fired_word(const Stream& stream, Word position, Word example, Word sample) {
  Word under{}, tied = Word{} + stream.wanted;
  if (stream.threshold >> 32) return tied;
  // Once the threshold has only zeros left, no tie can end under it.
  for (uint32_t rest = uint32_t(stream.threshold); rest != 0 && Lanes::any(tied); sample += 1u << kSampleBits) {
    Word random[4] = {position, example, sample, Word{} + stream.site_word};
    philox<Lanes>(random, stream.seed);
    SD_UNROLL
    for (int i = 0; i < 4; ++i, rest <<= 1) {
      const uint32_t bit = 0u - (rest >> 31);
      const Word differs = tied & (random[i] ^ bit);
      under |= differs & bit;
      tied ^= differs;
    }
  }
  return under;
}

}  // namespace structdrop
