// What a build says about itself and the machine.
#include "../common/layout.h"
#include "conv.h"
#include "layer.h"
#include "moments.h"
#include "runtime.h"
#include "simd.h"

namespace structdrop {

// 0 for the baseline, 1 for AVX2 and 2 for AVX-512. Only the baseline build is safe to ask.
SD_EXPORT int sd_best_instruction_set() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;  // every such CPU has F16C too
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

SD_EXPORT const char* sd_layouts() {
  static const std::string text =
      common_layouts() + SD_LAYOUT(Place, kind, at, rows) + SD_LAYOUT(Input, place, channels, size, mode) +
      SD_LAYOUT(Heads, place, floats, offset, count, head_step, token_step, width) +
      SD_LAYOUT(Attention, queries, keys, values, bias, key_count, causal, safe, fills, scale, key_span) +
      SD_LAYOUT(Term, adds, tensor, number) + SD_LAYOUT(Steps, terms, term_count, activation, slope) +
      SD_LAYOUT(Layer, kind, rows, in_channels, out_channels, groups, transposed, in, out, taps, stride, dilation,
                padding, weight, out_step, in_step, tap_step, compute, centre, centre_product,
                attention, span, inputs, input_count, moments, layer_norm,
                eps, prologue, gate, mask, masks_first, counted_eps, token_mask, epilogue, out_token_mask, row_mask,
                live, residual, result, feeds_next) +
      SD_LAYOUT(Segment, layers, group_rows, arena_floats) +
      SD_LAYOUT(Pipeline, layers, segments, segment_count, most_threads, tensors, state, offsets, arena, group_arenas,
                packed, is_packed, seconds, pieces) +
      SD_LAYOUT(Maps, data, rows, depth, height, width, channels) +
      SD_LAYOUT(Conv, x, y, weights, out_step, in_step, tap_steps, taps, stride, padding, mask) +
      SD_LAYOUT(Moments, logits, mean, squares, entropies, samples, rows, classes, cells, steps, earlier, mode, small,
                size);
  return text.c_str();
}

SD_EXPORT int sd_lanes() { return kLanes; }

SD_EXPORT int sd_is_threaded() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

// The vector generator on one counter, in place, for checks against known answers.
SD_EXPORT int sd_philox(uint32_t* words, uint64_t seed) {
  Words counter[4];
  for (int i = 0; i < 4; ++i) counter[i] = splat<Words>(words[i]);
  philox<VectorLanes>(counter, seed);
  for (int i = 0; i < 4; ++i) words[i] = counter[i][kLanes - 1];
  return kOk;
}

}  // namespace structdrop
