#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "device/staging_pool.h"
#include "engine/request.h"
#include "plan/gather.h"
#include "plan/layout.h"
#include "plan/slices.h"

namespace mtc {

// Note [Shared slices]
// The bus wants few, large copies, and the first of them soon. So several threads fill one slice,
// a span at a time: whoever claims its first span finds the memory, and whoever ends last sends it.
// A thread leaves a slice only when all its spans are claimed, even after a failure. So a staging
// block never waits for a thread that may not come.

// Note [Joined copies]
// Starting a copy costs more than sending a few KiB. The allocator often cuts a batch's buffers one
// after another from one block, and staging spaces them by the same granule. One copy then fills
// them all. What lies between two of them is the rest of the first one's granule, which it owns.

// The bytes that the CPU copies: into a host target, or through staging memory to the free lane.
class Stager {
 public:
  // `cheap` is for a transfer that one thread sends from its cache.
  Stager(const Request& request, const Layout& layout, StagingPool& pool, bool cheap);

  void add(uint32_t buffer) { slices_.add(request_->leaves, *layout_, buffer); }
  // Follows the last add(). `buffers` has the address of each of the layout's buffers.
  void plan(std::span<std::byte* const> buffers);

  size_t steps() const { return slice_of_step_.size(); }
  // Threads may take different steps at once.
  void step(size_t step);

  // After all steps: the event that follows the only slice, if there was just one.
  EventPtr only_slice_sent() const { return only_slice_sent_; }

 private:
  // Where a slice is staged.
  struct Memory {
    std::optional<StagingPool::Block> block;
    std::vector<std::byte> pageable;

    std::byte* data() { return block ? block->data() : pageable.data(); }
  };

  struct SharedSlice {
    std::atomic<size_t> claimed = 0;
    std::atomic<size_t> ended = 0;
    std::atomic<bool> open = false;
    std::atomic<bool> failed = false;
    Memory memory;
  };

  void find_memory(std::span<const Span> spans, Memory& memory);
  std::byte* target_of(const Span& span) const { return buffers_[span.buffer] + span.offset; }
  Stores stores() const;
  void fill(const Span& span, Memory& memory) const;
  void queue(std::span<const Span> spans, Memory& memory) const;
  template <typename Queue>
  void send(Memory& memory, Queue queue_copies);
  void stage_alone(std::span<const Span> spans);
  void stage_with_others(std::span<const Span> spans, SharedSlice& slice);

  const Request* request_;
  const Layout* layout_;
  StagingPool* pool_;
  Device* target_;
  bool cheap_;
  std::atomic<int> threads_at_work_ = 0;
  Slices slices_;
  std::span<std::byte* const> buffers_;
  RecycledVector<size_t> slice_of_step_;
  RecycledVector<SharedSlice> shared_;
  EventPtr only_slice_sent_;
};

}  // namespace mtc
