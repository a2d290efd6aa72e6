// PyTorch has no query for this. But it numbers the users' pools from one counter, and counts
// each pool's users: the MemPool itself, each scope, and each graph.

#include "device/cuda/pool_watch.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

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

struct Pool {
  PoolNumber number;
  // The device on which the MemPool counts as a user: the one that was current as it was made.
  c10::DeviceIndex home = -1;
};

// Returns false if the pool is gone. Of two devices that know it, the other one counts as its home,
// which at worst makes `device` seem to use it.
bool find_home(Pool& pool, c10::DeviceIndex device) {
  const c10::DeviceIndex devices = c10::cuda::device_count();
  for (int step = 1; step <= devices; ++step) {
    pool.home = static_cast<c10::DeviceIndex>((device + step) % devices);
    if (count_users(pool.home, pool.number) > 0) {
      return true;
    }
  }
  return false;
}

class Pools {
 public:
  bool any_in_use(c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    // Taking a number makes no pool, and shows which numbers others have taken.
    const PoolNumber ours = at::cuda::graph_pool_handle().second;
    while (++last_ < ours) {
      taken_.push_back({.number = last_});
    }
    auto& [seen, alive] = devices_.at(device);
    alive.insert(alive.end(), taken_.begin() + static_cast<ptrdiff_t>(seen), taken_.end());
    seen = taken_.size();
    bool in_use = false;
    for (auto pool = alive.begin(); pool != alive.end();) {
      const bool is_at_home = pool->home >= 0 && count_users(pool->home, pool->number) > 0;
      if (is_at_home || find_home(*pool, device)) {
        in_use |= count_users(device, pool->number) > (pool->home == device ? 1 : 0);
        ++pool;
      } else {
        pool = alive.erase(pool);
      }
    }
    return in_use;
  }

 private:
  struct OnDevice {
    size_t seen = 0;
    std::vector<Pool> alive;
  };

  std::mutex mutex_;
  PoolNumber last_ = 0;
  std::vector<Pool> taken_;
  std::array<OnDevice, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

}  // namespace

bool users_pool_may_be_active(c10::DeviceIndex device) {
  static auto* const pools = new Pools;
  return pools->any_in_use(device);
}

}  // namespace mtc::cuda
