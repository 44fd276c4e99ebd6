// Masks stored as bits in global memory: for the backward pass, and for boxes that reach too far for one block.
#pragma once

#include "window.cuh"

namespace structdrop {

inline bool fits_window(const Mask& mask) { return halo_of(mask) <= kLongestHalo; }

// The words of scratch memory that `store_words` needs.
int64_t words_to_store(const Mask& mask);

cudaError_t store_words(const Mask& mask, uint32_t* scratch, cudaStream_t stream, StoredWords& stored);

}  // namespace structdrop
