#pragma once

#include <cstddef>

namespace mtc {

// memcpy with non-temporal stores where the CPU has them. The bytes are visible to other cores and
// to devices when it returns.
void stream_copy(std::byte* into, const std::byte* from, size_t bytes);

// memcpy that leaves the bytes in the cache that all cores share, where a device reads them without
// a trip to memory. It takes a core about 1.7 times as long as stream_copy.
void demoting_copy(std::byte* into, const std::byte* from, size_t bytes);
// Whether this CPU can. On any other, demoting_copy is right but slow.
bool can_demote();

}  // namespace mtc
