// The number formats, and the instructions that multiply them. structdrop_fast/_ir/formats.py has their table.
//
// A 32-bit word holds several values. A dot adds the products of two words' values to a sum, in each lane. Each format
// is its own portable dot, and a native one gives the same integers.
#pragma once

#include "gemm.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace structdrop {

using Ints = Vec<int32_t, kLanes>;

// Integers of kBits bits. Inputs are stored plus kBias, since x86 multiplies unsigned bytes with signed ones.
template <int kBits, int kInputLimit, int kLimitOfWeights>
struct Integers {
  using Sum = Words;
  static constexpr int kPerWord = 32 / kBits, kLimit = kInputLimit, kWeightLimit = kLimitOfWeights;
  static constexpr int kBias = kBits == 8 ? 128 : 0, kRows = kLanes == 8 ? 4 : kKernelRows;
  // Two vectors of 16-bit integers whose norms are under 2^15 cannot overflow a sum, however long they are.
  static constexpr bool kByNorm = kBits == 16;

  static SD_INLINE Words encode(Floats v, int bias) { return (Words)(v + (0x1.8p23f + bias)) & ((1u << kBits) - 1); }
  static SD_INLINE Words part(Words word, int at, bool is_signed) {
    word <<= 32 - kBits * (at + 1);
    return is_signed ? (Words)((Ints)word >> (32 - kBits)) : word >> (32 - kBits);
  }
  static SD_INLINE void add(Sum& sum, Words a, Words b) {
    SD_UNROLL
    for (int at = 0; at < kPerWord; ++at) sum += part(a, at, !kBias) * part(b, at, true);
  }
  static SD_INLINE Floats value(Sum sum) { return __builtin_convertvector((Ints)sum, Floats); }
};

using Int16 = Integers<16, 32767, 32767>;
using Int8 = Integers<8, 127, 127>;
using Int7 = Integers<8, 127, 63>;  // two products then fit 16 bits, where vpmaddubsw would saturate

struct BFloat16 {
  using Sum = Floats;
  static constexpr int kPerWord = 2, kLimit = 0, kWeightLimit = 0, kBias = 0, kRows = kKernelRows;  // it has no scale
  static constexpr bool kByNorm = false;

  static SD_INLINE Words encode(Floats v, int) { return ((Words)v + 0x7fff + ((Words)v >> 16 & 1)) >> 16; }
  static SD_INLINE void add(Sum& sum, Words a, Words b) {
    sum += (Floats)(a & 0xffff0000u) * (Floats)(b & 0xffff0000u);
    sum += (Floats)(a << 16) * (Floats)(b << 16);
  }
  static SD_INLINE Floats value(Sum sum) { return sum; }
};

// SD_NATIVE_DOTS(ROW) lists the native dots, best first: the format, the dot, whether this processor has it, and the
// time of its products over float32's. They are in assembly, so that one build serves processors with and without.
#if (SD_VECTOR_BYTES == 64 && defined(__AVX512F__)) || (SD_VECTOR_BYTES == 32 && defined(__AVX2__))

struct Int16Pairs : Int16 {
  static SD_INLINE void add(Sum& sum, Words a, Words b) {
    Words pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
  }
};

struct Int7Pairs : Int7 {
  static SD_INLINE void add(Sum& sum, Words a, Words b) {
    Words pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(a), "v"(b), "v"(splat<Words>(0x00010001u)));
  }
};

#define SD_DOT(Name, Format, instruction)                               \
  struct Name : Format {                                                \
    static constexpr int kRows = kKernelRows;                           \
    static SD_INLINE void add(Sum& sum, Words a, Words b) {             \
      asm(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));      \
    }                                                                   \
  };
#define SD_PAIRS(ROW) ROW(kInt7, Int7Pairs, true, 0.48) ROW(kInt16, Int16Pairs, true, 0.66)

#if SD_VECTOR_BYTES == 64
SD_DOT(Int8Vnni, Int8, "vpdpbusd")
SD_DOT(Int16Vnni, Int16, "vpdpwssd")
SD_DOT(BFloat16Dot, BFloat16, "vdpbf16ps")
#define SD_NATIVE_DOTS(ROW)                                                                           \
  ROW(kInt8, Int8Vnni, __builtin_cpu_supports("avx512vnni"), 0.26)                                    \
  ROW(kInt16, Int16Vnni, __builtin_cpu_supports("avx512vnni"), 0.52)                                  \
  ROW(kBf16, BFloat16Dot, __builtin_cpu_supports("avx512bf16"), __builtin_cpu_is("amd") ? 0.52 : 1)   \
  SD_PAIRS(ROW)
#elif __GNUC__ >= 12
SD_DOT(Int8Vnni, Int8, "%{vex%} vpdpbusd")
SD_DOT(Int16Vnni, Int16, "%{vex%} vpdpwssd")
#define SD_NATIVE_DOTS(ROW)                                       \
  ROW(kInt8, Int8Vnni, __builtin_cpu_supports("avxvnni"), 0.26)   \
  ROW(kInt16, Int16Vnni, __builtin_cpu_supports("avxvnni"), 0.52) \
  SD_PAIRS(ROW)
#else
#define SD_NATIVE_DOTS SD_PAIRS
#endif

#elif defined(__aarch64__) && SD_VECTOR_BYTES == 16 && (defined(__ARM_FEATURE_DOTPROD) || defined(__linux__))

#ifdef __ARM_FEATURE_DOTPROD
#define SD_ALLOW_DOT
#define SD_HAS_DOT true
#else
#define SD_ALLOW_DOT ".arch armv8.2-a+dotprod\n"
#define SD_HAS_DOT getauxval(AT_HWCAP) & HWCAP_ASIMDDP
#endif

// ARM multiplies signed bytes. Inputs without a bias give the same sums in the end.
struct Int8Neon : Int8 {
  static constexpr int kBias = 0;
  static SD_INLINE void add(Sum& sum, Words a, Words b) {
    asm(SD_ALLOW_DOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  }
};
#define SD_NATIVE_DOTS(ROW) ROW(kInt8, Int8Neon, SD_HAS_DOT, 0.3)

#else
#define SD_NATIVE_DOTS(ROW)
#endif

}  // namespace structdrop
