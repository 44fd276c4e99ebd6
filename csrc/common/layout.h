// Describes structs as text, against which Python checks its ctypes mirrors when it loads a library.
#pragma once

#include <string>

#include "activations.h"
#include "mask.h"

namespace structdrop {

template <class... Fields>
std::string offsets_in(const void* whole, const Fields&... fields) {
  return (... + (" " + std::to_string(reinterpret_cast<const char*>(&fields) - static_cast<const char*>(whole))));
}

// A line such as "Place: kind, at, rows: 24 0 8 16": the fields, the size, and the fields' offsets.
#define SD_LAYOUT(Struct, ...)                                                                            \
  [] {                                                                                                    \
    struct Probe : Struct {                                                                               \
      std::string text() const { return std::to_string(sizeof(Struct)) + offsets_in(this, __VA_ARGS__); } \
    };                                                                                                    \
    return #Struct ": " #__VA_ARGS__ ": " + Probe{}.text() + "\n";                                        \
  }()

inline std::string common_layouts() {
#define SD_NAME(constant, name, value) " " name
  return "activations:" SD_ACTIVATIONS(SD_NAME) "\n" +
#undef SD_NAME
         SD_LAYOUT(Mask, samples, examples, channels, size, block, coupled, shared, site_word, threshold, strata, prime,
                   pitch, scale, scales, state, offsets) +
         SD_LAYOUT(Drop, x, out, dtype, channels_last, rows, in_rows, channels, cells, mask);
}

}  // namespace structdrop
