#pragma once

#include <cstdint>

#include "plan/limits.h"

namespace mtc {

// The copy options that concern bytes. Both sizes lie in [1, kMaxLeafBytes].
struct Options {
  bool pinned_staging = true;
  bool pack = true;
  int64_t alignment = 16;
  int64_t chunk_bytes = 32 * kMiB;
  bool independent = false;
  bool contiguous = false;
};

}  // namespace mtc
