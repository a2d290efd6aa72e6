#pragma once

#include <c10/core/Device.h>

namespace mtc::cuda {

// Whether some thread may be inside `torch.cuda.use_mem_pool` for this device. A pool that graphs
// were captured in looks the same. It needs PyTorch's own caching allocator, and is cheap.
bool users_pool_may_be_active(c10::DeviceIndex device);

}  // namespace mtc::cuda
