#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>

namespace mtc::cuda {

// Page-locked host memory for the staging pool. The caller has set the device.
c10::DataPtr allocate_staging_memory(int64_t bytes);

}  // namespace mtc::cuda
