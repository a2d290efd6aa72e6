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
#include "engine/returned_blocks.h"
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
// The allocator has one lock, and a thread that finds it held goes to sleep. Freeing a batch beside
// a refill takes four times as long as freeing it alone. So the thread frees the small outputs too,
// and it stands back while a transfer calls the allocator. Where batches come faster than it can
// serve them, a caller that drops or asks for blocks waits for it. That is quicker than calling the
// allocator beside it, and than freeing the blocks without it, whose cache has the allocator's
// tables.

// Small, fresh blocks of one device. Any thread may call any method.
class BlockReserve {
 public:
  enum class Need : uint8_t { kAny, kIdle };

  // A batch with fewer blocks gains less than waking the thread costs.
  static constexpr size_t kFewestBlocks = 32;
  static constexpr int64_t kMostBytes = (8 * kMiB) - ReturnedBlocks::kMostBytes;
  // The thread prepares for so many calls of take().
  static constexpr size_t kBatchesAhead = 8;

  // While one lives, the thread leaves the allocator alone. `reserve` may be null.
  class Precedence {
   public:
    explicit Precedence(BlockReserve* reserve);
    ~Precedence();
    Precedence(const Precedence&) = delete;
    Precedence& operator=(const Precedence&) = delete;

   private:
    BlockReserve* reserve_;
  };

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
  // The thread frees the blocks that are offered to this.
  const std::shared_ptr<ReturnedBlocks>& returned() const { return returned_; }
  // Ends the thread, and frees the blocks.
  void stop();

  const DeviceStream& pool() const { return pool_; }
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
  static constexpr size_t kShelves = ReturnedBlocks::kLargestBlock / kGranuleBytes;
  using Counts = std::array<size_t, kShelves>;
  enum class Stock : uint8_t { kEnough, kLow, kShort };

  void run();
  void free_returned();
  // Calls the allocator once no transfer has precedence.
  template <typename Call>
  void in_turn(Call call);
  // These need the lock.
  Stock stock_for(const Counts& asked) const;
  Counts missing() const;
  int64_t stocked_bytes() const;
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
  std::shared_ptr<ReturnedBlocks> returned_ = std::make_shared<ReturnedBlocks>();
  std::vector<c10::DataPtr> to_free_;
  std::atomic<int> precedences_ = 0;
  std::atomic<bool> is_in_allocator_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace mtc
