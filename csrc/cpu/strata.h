// The fired bits of a stratified mask.
#pragma once

#include "../common/mask.h"

namespace structdrop {

// Replaces each position in `words` with its word. `count` is a multiple of the vector width, and each sample is under
// mask.strata. A coupled mask's words are all ones or all zeros.
void fire_stratified(const Mask& mask, uint32_t* words, const uint32_t* examples, const uint32_t* samples,
                     int64_t count);

}  // namespace structdrop
