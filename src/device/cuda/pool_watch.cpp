// PyTorch has no query for this. But it numbers the users' pools from one counter, and counts
// each pool's users: the MemPool itself, each scope, and each graph.

#include "device/cuda/pool_watch.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <array>
#include <mutex>
#include <vector>

namespace mtc::cuda {
namespace {

using PoolNumber = c10::CaptureId_t;

int count_users(c10::DeviceIndex device, PoolNumber pool) {
  try {
    return c10::cuda::CUDACachingAllocator::getPoolUseCount(device, {0, pool});
  } catch (const c10::Error&) {
    return 0;  // It is gone, or on another device, or only its number was ever taken.
  }
}

class Pools {
 public:
  bool any_in_use(c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    // Taking a number makes no pool, and shows which numbers others have taken.
    const PoolNumber ours = at::cuda::graph_pool_handle().second;
    while (++last_ < ours) {
      taken_.push_back(last_);
    }
    auto& [seen, alive] = devices_.at(device);
    alive.insert(alive.end(), taken_.begin() + static_cast<ptrdiff_t>(seen), taken_.end());
    seen = taken_.size();
    bool in_use = false;
    std::erase_if(alive, [&](PoolNumber pool) {
      const int count = count_users(device, pool);
      in_use |= count > 1;
      return count == 0;
    });
    return in_use;
  }

 private:
  struct OnDevice {
    size_t seen = 0;
    std::vector<PoolNumber> alive;
  };

  std::mutex mutex_;
  PoolNumber last_ = 0;
  std::vector<PoolNumber> taken_;
  std::array<OnDevice, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

}  // namespace

bool users_pool_may_be_active(c10::DeviceIndex device) {
  static auto* const pools = new Pools;
  return pools->any_in_use(device);
}

}  // namespace mtc::cuda
