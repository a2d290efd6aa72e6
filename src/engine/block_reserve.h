#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "device/backoff.h"
#include "device/device.h"
#include "engine/allocator_turns.h"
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
// the default stream has passed the moment of its allocation. A block that has been given out goes
// back to the allocator, which alone knows what streams still use it, and never to a shelf.
//
// An output is freed at the moment when it is dropped, although the thread could save the caller
// that time. A free acts on the streams that were recorded on the block. Later, one of them may
// have been destroyed, or a capture or a user's pool may have begun, in which PyTorch forgets them.

// Small, fresh blocks of one device. Any thread may call any method.
class BlockReserve {
 public:
  enum class Need : uint8_t { kAny, kIdle };

  // A batch with fewer blocks gains less than waking the thread costs.
  static constexpr size_t kFewestBlocks = 32;
  static constexpr int64_t kMostBytes = 8 * kMiB;
  // The thread prepares for so many calls of take().
  static constexpr size_t kBatchesAhead = 8;

  // `pool` is the default stream. All blocks are freed after `lifetime` without a take(). Throws
  // std::system_error if no thread can be had.
  explicit BlockReserve(const DeviceStream& pool,
                        std::chrono::milliseconds lifetime = std::chrono::seconds(1));
  ~BlockReserve() { stop(); }
  BlockReserve(const BlockReserve&) = delete;
  BlockReserve& operator=(const BlockReserve&) = delete;

  // Returns a block for each size, or a null one where the reserve has none or the size is 0.
  std::vector<c10::DataPtr> take(std::span<const int64_t> sizes, Need need);
  // The allocator of the blocks that take() has given.
  c10::Allocator* allocator() const { return allocator_.load(std::memory_order_relaxed); }
  // Ends the thread, and frees the blocks.
  void stop();

  const DeviceStream& pool() const { return pool_; }
  const std::shared_ptr<AllocatorTurns>& turns() const { return turns_; }
  int64_t bytes();

 private:
  // Blocks of one size, the oldest first. Taking one frees nothing, as it would in a deque.
  class Shelf {
   public:
    size_t size() const { return blocks_.size() - taken_; }
    c10::DataPtr&& take() { return std::move(blocks_[taken_++]); }
    void add(std::vector<c10::DataPtr>& blocks);

   private:
    std::vector<c10::DataPtr> blocks_;
    size_t taken_ = 0;
  };

  // Shelf n holds blocks of n + 1 granules.
  static constexpr size_t kShelves = 8 * kKiB / kGranuleBytes;
  using Counts = std::array<size_t, kShelves>;
  enum class Stock : uint8_t { kEnough, kLow, kShort };

  void run();
  // These need the lock.
  Stock stock_for(const Counts& asked) const;
  Counts missing() const;
  int64_t stocked_bytes() const;
  // These let go of it meanwhile, since a call of the allocator may wait for the GIL.
  void free_all(std::unique_lock<std::mutex>& lock);
  // Allocates for one call of take(). Returns false if it has added nothing.
  bool refill(std::unique_lock<std::mutex>& lock);

  DeviceStream pool_;
  std::chrono::milliseconds lifetime_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Shelf, kShelves> shelves_;
  // The most blocks that one call has asked for.
  Counts asked_{};
  // The newest blocks of each shelf, which are idle only once the event has passed.
  Counts fresh_{};
  EventPtr idle_after_;
  std::atomic<c10::Allocator*> allocator_ = nullptr;
  Deadline expires_at_;
  Stock stock_ = Stock::kEnough;
  bool stopping_ = false;
  std::shared_ptr<AllocatorTurns> turns_ = std::make_shared<AllocatorTurns>();
  std::once_flag joined_;
  std::thread thread_;
};

// `reserve` may be null.
inline AllocatorTurns::Precedence precedence_over(const BlockReserve* reserve) {
  return AllocatorTurns::Precedence(reserve == nullptr ? nullptr : reserve->turns().get());
}

}  // namespace mtc
