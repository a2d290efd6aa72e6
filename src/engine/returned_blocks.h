#pragma once

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "device/backoff.h"
#include "plan/limits.h"

namespace mtc {

// The blocks of outputs that have been dropped, which the reserve's thread frees a moment later.
// See Note [The reserve]. Any thread may call any method.
class ReturnedBlocks {
 public:
  static constexpr int64_t kMostBytes = 2 * kMiB;
  static constexpr int64_t kLargestBlock = 8 * kKiB;

  // From now on, it takes blocks that have this deleter. With null, it takes none.
  void accept(c10::DeleterFnPtr deleter) {
    const std::scoped_lock lock(mutex_);
    deleter_ = deleter;
  }

  // Has callers wait for the thread, which is behind. The deadline only guards against its stall.
  void hold_callers(Deadline until) { held_until_.store(until, std::memory_order_relaxed); }
  void release_callers() { hold_callers(Deadline()); }
  void wait_while_held() const noexcept {
    for (Backoff backoff;;) {
      const Deadline until = held_until_.load(std::memory_order_relaxed);
      if (until == Deadline() || !backoff.pause(until)) {
        return;
      }
    }
  }

  // Moves the block here, or else leaves it alone. It waits for no lock, so a forked child may call
  // it.
  void offer(c10::DataPtr& block, int64_t bytes) noexcept {
    wait_while_held();
    const std::unique_lock lock(mutex_, std::try_to_lock);
    const int64_t size = round_up(bytes, kGranuleBytes);
    if (lock && block.get_deleter() == deleter_ && size > 0 && size <= kLargestBlock &&
        bytes_ + size <= kMostBytes && blocks_.size() < blocks_.capacity()) {
      blocks_.push_back(std::move(block));
      bytes_ += size;
    }
  }

  // Exchanges the blocks for an empty vector, whose memory is used again.
  void move_to(std::vector<c10::DataPtr>& empty) {
    empty.reserve(kMostBytes / kGranuleBytes);
    const std::scoped_lock lock(mutex_);
    blocks_.swap(empty);
    bytes_ = 0;
  }

 private:
  std::mutex mutex_;
  std::vector<c10::DataPtr> blocks_;
  int64_t bytes_ = 0;
  c10::DeleterFnPtr deleter_ = nullptr;
  std::atomic<Deadline> held_until_;
};

}  // namespace mtc
