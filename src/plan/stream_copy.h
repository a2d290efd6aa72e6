#pragma once

#include <cstddef>

namespace mtc {

// memcpy with non-temporal stores where the CPU has them. The bytes are visible to other cores and
// to devices when it returns.
void stream_copy(std::byte* into, const std::byte* from, size_t bytes);

}  // namespace mtc
