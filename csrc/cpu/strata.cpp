// The high 16 bits of a unit's number nearly always decide whether it fires. That halves the Philox calls, and puts two
// channels in each 32-bit lane. The one word in 300 that they leave in doubt is drawn again in full.
#include "strata.h"

#include "../common/strata.h"
#include "simd.h"

namespace structdrop {
namespace {

struct VectorHalves {
  using Half = Vec<uint16_t, 2 * kLanes>;
  using Signed = Vec<int16_t, 2 * kLanes>;

  static SD_INLINE Half all(uint32_t value) { return splat<Half>(uint16_t(value)); }

  static SD_INLINE Half high_product(Half a, Half b) {
#if SD_VECTOR_BYTES == 64 && defined(__AVX512BW__)
    return (Half)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
#elif SD_VECTOR_BYTES == 32 && defined(__AVX2__)
    return (Half)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
#elif SD_VECTOR_BYTES == 16 && defined(__SSE2__)
    return (Half)_mm_mulhi_epu16((__m128i)a, (__m128i)b);
#else
    using Wide = Vec<uint32_t, 2 * kLanes>;
    return __builtin_convertvector(__builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 16, Half);
#endif
  }

  // Residues are under 2^15, so the cheaper signed comparison will do.
  static SD_INLINE Half less_one_if_under(Half value, Half a, Half b) { return value + (Half)((Signed)a < (Signed)b); }
};

using Half = VectorHalves::Half;

SD_INLINE Half pair(Words low, Words high) { return (Half)((low & 0xFFFF) | high << 16); }
SD_INLINE Half least(Half a, Half b) { return a < b ? a : b; }

// A number's high half is up to this much more than its estimate: its start's low half and its offset were cut off.
constexpr uint16_t kSlack = 2;

struct Estimate {
  Words fired, doubted;
};

class Estimator {
 public:
  explicit Estimator(const Mask& mask)
      : stream_(mask.stream()), count_(uint32_t(mask.strata)), orders_(count_, uint32_t(mask.prime)), offset_(count_) {}

  SD_INLINE Estimate operator()(Words position, Words example, Words sample) const {
    Words keys[4], fired{};
    unit_words<VectorLanes>(stream_, position, example, kOrderTag + count_, keys);
    Half first_key = pair(keys[0], keys[0] + keys[1]), turn_key = pair(keys[2], keys[2] + keys[3]);
    const Half first_step = pair(2 * keys[1], 2 * keys[1]), turn_step = pair(2 * keys[3], 2 * keys[3]);
    const Half samples = pair(sample, sample), threshold = VectorHalves::all(uint32_t(stream_.threshold >> 16));

    Half margin = VectorHalves::all(0xFFFF);  // the least distance past 0 or the threshold
    for (uint32_t call = 0; call < 4 && stream_.wanted >> 8 * call; ++call) {
      Words starts[4], bits{};
      unit_words<VectorLanes>(stream_, position, example, kStartTag + (call << kSampleBits) + count_, starts);
      SD_UNROLL
      for (uint32_t i = 0; i < 4; ++i, first_key += first_step, turn_key += turn_step) {
        if (!(stream_.wanted >> (8 * call + 2 * i))) break;
        const Half most = (Half)starts[i] + offset_(orders_.rank(samples, first_key, turn_key)) + kSlack;
        margin = least(margin, least(most, most - threshold));
        bits |= (Words)(most < threshold) & (0x00020001u << 2 * i);
      }
      fired |= ((bits | bits >> 16) & 0xFF) << 8 * call;
    }
    return {fired & stream_.wanted, (Words)(margin <= kSlack)};
  }

 private:
  Stream stream_;
  uint32_t count_;
  Orders<VectorHalves> orders_;
  Orders<VectorHalves>::Fraction offset_;
};

__attribute__((noinline)) uint32_t exact_word(const Mask& mask, uint32_t position, uint32_t example, uint32_t sample) {
  const Orders<OneHalf> orders(uint32_t(mask.strata), uint32_t(mask.prime));
  return stratified_word<OneLane>(mask.stream(), orders, uint32_t(mask.strata), position, example, sample);
}

}  // namespace

void fire_stratified(const Mask& mask, uint32_t* words, const uint32_t* examples, const uint32_t* samples,
                     int64_t count) {
  const Estimator estimate(mask);
  const bool certain = mask.threshold >> 32, coupled = mask.coupled;
  for (int64_t i = 0; i < count; i += kLanes) {
    Estimate result{splat<Words>(mask.bits_of(0)), {}};
    if (!certain) result = estimate(load<Words>(words + i), load<Words>(examples + i), load<Words>(samples + i));
    if (VectorLanes::any(result.doubted))
      for (int lane = 0; lane < kLanes; ++lane)
        if (result.doubted[lane])
          result.fired[lane] = exact_word(mask, words[i + lane], examples[i + lane], samples[i + lane]);
    store(words + i, coupled ? 0u - result.fired : result.fired);
  }
}

}  // namespace structdrop
