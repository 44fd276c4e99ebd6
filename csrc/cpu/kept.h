// Which channels the product can leave out: those that channel dropout takes from all rows of a micro-kernel call.
//
// Such rows come from one image, if its map is large, or from one sample under shared masks. They hold zeros there, so
// leaving the channels out changes no sum.
#pragma once

#include "gemm.h"
#include "patches.h"

namespace structdrop {

// An entry for each kKernelRows of the tiles, valid until this thread's next call; or null.
inline const Kept* kept_channels(const Mask* mask, const Tiling& tiling, int64_t first, int64_t last) {
  if (!mask || !mask->whole_map() || mask->coupled || mask->channels > INT32_MAX - 32) return nullptr;
  const int64_t calls = ceil_div(last - first, kKernelRows), groups = mask->groups();
  thread_local std::vector<uint32_t> dropped;
  dropped.assign(calls * groups, ~0u);
  tiling.each_patch(first, last, [&](const Patch& patch) {
    const uint32_t* const words = map_words(*mask, patch.row, 0, groups);
    for (int64_t call = patch.slot / kKernelRows; call * kKernelRows < patch.slot + patch.height * patch.width; ++call)
      for (int64_t g = 0; g < groups; ++g) dropped[call * groups + g] &= words[g];
  });

  thread_local std::vector<Kept> kept;
  thread_local Scratch<int32_t> scratch;
  const int64_t depth = round_up(mask->channels, kDepthStep);
  int32_t* steps = scratch.get(calls * (depth + 1));
  kept.assign(calls, Kept{});
  for (int64_t call = 0; call < calls; ++call) {
    const uint32_t* const words = &dropped[call * groups];
    if (call && std::equal(words, words + groups, words - groups)) {
      kept[call] = kept[call - 1];
      continue;
    }
    int64_t count = mask->channels;
    for (int64_t g = 0; g < groups; ++g) count -= __builtin_popcount(words[g] & mask->bits_of(g));
    if (16 * round_up(count, kDepthStep) > 15 * depth) continue;  // following a list has a small cost too
    int64_t n = 0, zeros = 0;                                     // any channel of zeros fills the list up
    for (int64_t c = 0; c < mask->channels; ++c) {
      const bool gone = words[c >> 5] >> (c & 31) & 1;
      steps[n] = int32_t(c), n += !gone, zeros = gone ? c : zeros;
    }
    while (n % kDepthStep) steps[n++] = int32_t(zeros);
    kept[call] = {std::exchange(steps, steps + n), n};
  }
  return kept.data();
}

}  // namespace structdrop
