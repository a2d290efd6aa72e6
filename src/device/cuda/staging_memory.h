#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>

namespace mtc::cuda {

// Page-locked host memory for the staging pool. The caller has set the device.
c10::DataPtr allocate_staging_memory(int64_t bytes);
// Whether the device's kernels find that memory at the address that it has on the host.
bool can_read_staging_memory(c10::DeviceIndex device);

}  // namespace mtc::cuda
