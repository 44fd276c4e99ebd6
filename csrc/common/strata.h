// Stratified masks, for host and device. structdrop_fast/reference/_strata.py defines them.
//
// A sample's rank needs only 16-bit arithmetic. `Halves` says what holds such a number (one uint32_t, or a vector of
// uint16_t) and gives the operations that are not operators.
#pragma once

#include "philox.h"

namespace structdrop {

constexpr uint32_t kStartTag = 1u << 27, kOrderTag = 2u << 27;  // in the counter's third word
constexpr uint32_t kLowCall = 4;                                // the first call for the starts' low halves

struct OneHalf {
  using Half = uint32_t;
  static SD_INLINE Half all(uint32_t value) { return value; }
  static SD_INLINE Half high_product(Half a, Half b) { return a * b >> 16; }
  static SD_INLINE Half less_one_if_under(Half value, Half a, Half b) { return value - (a < b); }
};

// The permutations of `count` samples, up to 2^14, with the least prime that is at least `count`.
template <class Halves>
class Orders {
  using Half = typename Halves::Half;

 public:
  // Gives v * 2^16 / n for v < n, too small by less than 1 + v / 2^16.
  struct Fraction {
    Half high, low;

    SD_INLINE explicit Fraction(uint32_t n) : high(Halves::all(~0u / n >> 16)), low(Halves::all(~0u / n & 0xFFFF)) {}
    SD_INLINE Half operator()(Half v) const { return v * high + Halves::high_product(v, low); }
  };

  SD_INLINE Orders(uint32_t count, uint32_t prime)
      : gaps_(prime - count), count_(Halves::all(count)), prime_(Halves::all(prime)), over_prime_(prime) {}

  // The place of `sample`, which is under `count`, in channel j's order. The 16-bit keys are k0 + j k1 and k2 + j k3.
  SD_INLINE Half rank(Half sample, Half first_key, Half turn_key) const {
    const Half one = Halves::all(1), factor_key = (first_key ^ turn_key * turn_key) & Halves::all(0xFFFF);
    const Half factor = one + Halves::high_product(factor_key, prime_ - one);
    const Half residue = prime_ - count_ + reduced(sample + Halves::high_product(turn_key, count_), count_);
    const Half quotient = Halves::high_product(residue, over_prime_(factor));  // too small by 1 at most
    const Half image = reduced(factor * residue - quotient * prime_, prime_);

    Half rank = image - Halves::all(gaps_ != 0), gap{};  // residue 0 leaves its gap at 0
    for (uint32_t unused = 1; unused < gaps_; ++unused) {
      gap = reduced(gap + factor, prime_);
      rank = Halves::less_one_if_under(rank, gap, image);
    }
    return rank;
  }

 private:
  // v mod n, for v under 2 * n.
  static SD_INLINE Half reduced(Half v, Half n) {
    const Half less = v - n;
    return less < v ? less : v;
  }

  uint32_t gaps_;
  Half count_, prime_;
  Fraction over_prime_;
};

// The four random words of one call. They are the same in all samples.
template <class Lanes, class Word = typename Lanes::Word>
SD_INLINE void unit_words(const Stream& stream, Word position, Word example, uint32_t field, Word (&random)[4]) {
  random[0] = position, random[1] = example, random[2] = Word{} + field, random[3] = Word{} + stream.site_word;
  philox<Lanes>(random, stream.seed);
}

// Bit j is set if channel j's number in `sample`, which is under `count`, is under the threshold.
template <class Lane>
SD_INLINE uint32_t stratified_word(const Stream& stream, const Orders<OneHalf>& orders, uint32_t count,
                                   uint32_t position, uint32_t example, uint32_t sample) {
  uint32_t keys[4], fired = 0;
  unit_words<Lane>(stream, position, example, kOrderTag + count, keys);
  for (uint32_t call = 0; call < 4 && stream.wanted >> 8 * call; ++call) {
    uint32_t high[4], low[4];
    unit_words<Lane>(stream, position, example, kStartTag + (call << kSampleBits) + count, high);
    unit_words<Lane>(stream, position, example, kStartTag + ((kLowCall + call) << kSampleBits) + count, low);
    SD_UNROLL
    for (uint32_t i = 0; i < 8; ++i) {
      const uint32_t j = 8 * call + i, shift = i % 2 * 16;
      const uint32_t start = high[i / 2] >> shift << 16 | (low[i / 2] >> shift & 0xFFFF);
      const uint32_t rank = orders.rank(sample, (keys[0] + j * keys[1]) & 0xFFFF, (keys[2] + j * keys[3]) & 0xFFFF);
      // (start + rank * 2^32 / count) mod 2^32 < threshold, with both sides multiplied by count.
      const uint64_t scaled = uint64_t{start} * count + (uint64_t{rank} << 32), lap = uint64_t{count} << 32;
      fired |= uint32_t((scaled < lap ? scaled : scaled - lap) < stream.threshold * count) << j;
    }
  }
  return fired & stream.wanted;
}

}  // namespace structdrop
