#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "device/device.h"
#include "plan/limits.h"

namespace mtc {

// Note [The reserve]
// A storage over a part of another's block cannot work: recordStream needs the allocator's own
// deleter and the block's exact address, and otherwise does nothing. So each independent output
// needs a block from the allocator, and for hundreds of small tensors that takes longer than their
// upload. A thread therefore allocates blocks ahead, in the sizes that recent batches have had.
//
// They come from the pool of the default stream, which is the one stream that cannot be captured.
// That stream may use a block at once. A lane may write it only when it is idle, which it is once
// the default stream has passed the moment of its allocation. A block that has been given out never
// returns here.

// Small, fresh blocks of one device. Any thread may call any method.
class BlockReserve {
 public:
  enum class Need : uint8_t { kAny, kIdle };

  // A batch with fewer blocks gains less than waking the thread costs.
  static constexpr size_t kFewestBlocks = 32;
  static constexpr int64_t kMostBytes = 8 * kMiB;

  // `pool` is the default stream. All blocks are freed after `lifetime` without a take(). Throws
  // std::system_error if no thread can be had.
  explicit BlockReserve(const DeviceStream& pool,
                        std::chrono::milliseconds lifetime = std::chrono::seconds(1));
  ~BlockReserve() { stop(); }
  BlockReserve(const BlockReserve&) = delete;
  BlockReserve& operator=(const BlockReserve&) = delete;

  // Returns a storage of exactly each size, or a null one where the reserve has none or the size is
  // 0. The thread then prepares for two more such calls.
  std::vector<c10::Storage> take(std::span<const int64_t> sizes, Need need);
  // Ends the thread, and frees the blocks.
  void stop();

  const DeviceStream& pool() const { return pool_; }
  int64_t bytes();

 private:
  // Shelf n holds blocks of n + 1 granules, the oldest first.
  static constexpr size_t kShelves = 16;
  using Counts = std::array<size_t, kShelves>;

  struct Block {
    c10::Storage storage;
    // It follows the allocation, in the default stream.
    EventPtr idle_after;
  };
  using Shelves = std::array<std::deque<Block>, kShelves>;

  void run();
  // These two need the lock.
  Counts missing() const;
  int64_t stocked_bytes() const;
  Shelves allocate(const Counts& counts) const;

  DeviceStream pool_;
  std::chrono::milliseconds lifetime_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Shelves shelves_;
  Counts wanted_{};
  bool was_asked_ = false;
  bool stopping_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace mtc
