// The dropped bits of any window of a mask, 32 channels to a word.
#pragma once

#include "../common/mask.h"

namespace structdrop {

struct Window {
  int64_t row, rows;
  int64_t group, groups;
  int64_t start[3], extent[3];  // inside the map, and not empty

  int64_t cells() const { return extent[0] * extent[1] * extent[2]; }
};

// Returns words of (rows, groups, *extent), valid until this thread's next call. Bit j is set where channel
// 32 * group + j is dropped. A coupled mask has the one group 0, whose words are all ones or all zeros.
const uint32_t* dropped_words(const Mask& mask, const Window& window);

}  // namespace structdrop
