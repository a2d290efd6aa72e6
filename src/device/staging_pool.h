#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <vector>

#include "device/device.h"

namespace mtc {

// Pinned blocks of one size, shared by all threads and devices. Their number depends on the largest
// transfer so far and never on timing, so it stops growing after warm-up.
class StagingPool {
 public:
  // One block, held from filling it to sending it.
  class Block {
   public:
    // Follows a reserve(). Blocks go only to streams that have nothing to wait for, so a wait here
    // lasts one slice's copy.
    explicit Block(StagingPool& pool) : pool_(&pool), data_(pool.acquire()) {}
    ~Block() { pool_->release(data_, std::move(read_until_)); }
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;

    std::byte* data() const { return data_; }
    // The block is not handed out again before this event.
    void read_until(EventPtr event) { read_until_ = std::move(event); }

   private:
    StagingPool* pool_;
    std::byte* data_;
    EventPtr read_until_;
  };

  // The cap is a whole number of MiB.
  explicit StagingPool(int64_t cap_bytes);

  // How many blocks it lacks to suit a transfer of this many slices.
  size_t missing(size_t slices) const;
  // Adds those.
  void reserve(Device& device, size_t slices);

  // How many blocks may be held for filling at once. Any reserve() provides that many, so one who
  // keeps within it waits only for copies, and never for a block that it holds itself.
  size_t most_to_fill() const;

  int64_t block_bytes() const { return block_bytes_; }
  int64_t bytes() const;

 private:
  struct InFlight {
    std::byte* data;
    EventPtr event;
  };

  std::byte* acquire();
  void release(std::byte* data, EventPtr read_until);

  const int64_t block_bytes_;
  const size_t max_blocks_;
  std::mutex growth_;
  mutable std::mutex mutex_;
  size_t blocks_ = 0;
  std::vector<c10::DataPtr> slabs_;
  // A stack, so that small transfers reuse the block that is still in the cache.
  std::vector<std::byte*> free_;
  std::deque<InFlight> in_flight_;
};

}  // namespace mtc
