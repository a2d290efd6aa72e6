#pragma once

#include "images/pixels.h"

namespace mtc::images {

// Work that may run at once, and that the next launch may depend on.
struct Launch {
  enum class Kind : uint8_t { kScans, kTransforms, kPixels };

  Kind kind;
  // A Decoding for each scan, and otherwise the passes of a stage.
  Address list;
  uint32_t count;
  uint32_t tiles;
};

void run_on_host(const Launch& launch);

}  // namespace mtc::images
