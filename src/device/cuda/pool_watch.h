#pragma once

#include <c10/core/Device.h>

namespace mtc::cuda {

// Whether the calling thread is inside `torch.cuda.use_mem_pool` for this device, which is current.
// It needs PyTorch's own caching allocator, and is cheap unless a pool's users have just changed.
bool allocates_from_users_pool(c10::DeviceIndex device);

}  // namespace mtc::cuda
