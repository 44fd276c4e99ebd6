// What Python asks about the library itself. None of it creates a context on a device.
#include "launch.cuh"

#define SD_QUOTE(text) #text
#define SD_TEXT(macro) SD_QUOTE(macro)

// The architectures that have machine code, such as "80_90". Other devices from sm_80 on compile the PTX.
SD_EXPORT const char* sd_architectures() { return SD_TEXT(SD_ARCHITECTURES); }

// Names the sources and the command that made this build. setup.py looks for it in the file.
SD_EXPORT const char* sd_digest() { return SD_TEXT(SD_DIGEST); }

// Versions are 1000 * major + 10 * minor. The driver's is 0 if there is none.
SD_EXPORT int sd_runtime_version() { return CUDART_VERSION; }

SD_EXPORT int sd_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

SD_EXPORT const char* sd_error_text(int status) { return cudaGetErrorString(cudaError_t(status)); }
