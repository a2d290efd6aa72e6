// PyTorch has no query for this. But it numbers the users' pools from one counter, counts each
// pool's users, and lists each pool's memory.

#include "device/cuda/pool_watch.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <vector>

namespace mtc::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;
using PoolNumber = c10::CaptureId_t;
// For each pool, its users beyond the MemPool itself: a scope, or graphs that were captured in it.
using Users = std::map<PoolNumber, int>;

int count_users(c10::DeviceIndex device, PoolNumber pool) {
  try {
    return allocator::getPoolUseCount(device, {0, pool});
  } catch (const c10::Error&) {
    return 0;  // It is gone, or on another device, or only its number was ever taken.
  }
}

class Pools {
 public:
  Users in_use(c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    // Taking a number makes no pool, and shows which numbers others have taken.
    const PoolNumber ours = at::cuda::graph_pool_handle().second;
    while (++last_ < ours) {
      taken_.push_back(last_);
    }
    auto& [seen, alive] = devices_.at(device);
    alive.insert(alive.end(), taken_.begin() + static_cast<ptrdiff_t>(seen), taken_.end());
    seen = taken_.size();
    Users users;
    std::erase_if(alive, [&](PoolNumber pool) {
      const int count = count_users(device, pool);
      if (count > 1) {
        users[pool] = count - 1;
      }
      return count == 0;
    });
    return users;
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

bool lands_in_any(const Users& pools) {
  const c10::DataPtr probe = allocator::get()->allocate(1);
  const auto address = reinterpret_cast<uintptr_t>(probe.get());
  return std::ranges::any_of(pools, [&](const auto& pool) {
    return std::ranges::any_of(
        allocator::snapshot({0, pool.first}).segments,
        [&](const auto& part) { return address - part.address < part.total_size; });
  });
}

}  // namespace

bool allocates_from_users_pool(c10::DeviceIndex device) {
  static auto* const pools = new Pools;
  thread_local Users last_users;
  thread_local bool last_answer = false;
  Users users = pools->in_use(device);
  if (users != last_users) {
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
      return false;  // The probe would land in the graph's pool.
    }
    last_answer = !users.empty() && lands_in_any(users);
    last_users = std::move(users);
  }
  return last_answer;
}

}  // namespace mtc::cuda
