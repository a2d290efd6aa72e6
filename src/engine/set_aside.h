#pragma once

#include <cstdint>
#include <vector>

#include "engine/request.h"

namespace mtc {

// Note [Downloads]
// A download has the values of the moment of the call, so the call queues a read of every source in
// the caller's stream. Where it can, that read is a quick copy within the GPU, and the ordered lane
// downloads the copy beside the caller's later work. Otherwise it is the download itself.

// Copies a request's GPU leaves within their GPUs, and points the leaves at the copies, which the
// result holds. It does nothing, and returns nothing, if a GPU has no memory for that.
std::vector<c10::Storage> set_aside(Request& request);

// The memory that this would take.
int64_t bytes_to_set_aside(const Request& request);

}  // namespace mtc
