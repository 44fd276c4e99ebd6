// Masks stored as bits in global memory: for masks that other kernels cannot draw.
#pragma once

#include "window.cuh"

namespace structdrop {

inline bool fits_window(const Mask& mask) { return halo_of(mask) <= kLongestHalo; }

// Only one kernel draws stratified masks, so their code costs the others no registers.
inline bool is_stored_first(const Mask& mask) { return mask.strata || !fits_window(mask); }

// `scratch` has sd_scratch_words(&mask) words.
cudaError_t store_words(const Mask& mask, uint32_t* scratch, cudaStream_t stream, StoredWords& stored);

}  // namespace structdrop
