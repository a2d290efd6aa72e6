#pragma once

#include <cstddef>
#include <cstdint>

namespace mtc {

// One of many small copies. `zeros` bytes of padding are written after it.
struct Range {
  const std::byte* from;
  std::byte* into;
  uint32_t bytes;
  uint32_t zeros;
};

}  // namespace mtc
