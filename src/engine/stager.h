#pragma once

#include <optional>
#include <span>
#include <vector>

#include "device/staging_pool.h"
#include "engine/request.h"
#include "plan/gather.h"
#include "plan/layout.h"
#include "plan/slices.h"

namespace mtc {

// Note [Joined copies]
// Starting a copy costs more than sending a few KiB. The allocator often cuts a batch's buffers one
// after another from one block, and staging spaces them by the same granule. One copy then fills
// them all. What lies between two of them is the rest of the first one's granule, which it owns.

// Who takes a transfer through its stages.
enum class Way : uint8_t {
  kGraph,
  // The caller, as waking a thread would take about as long as the work.
  kAlone,
  // The caller, with help in the filling. See Note [Shared gathers].
  kShared,
};

// The bytes that the CPU copies: into a host target, or through staging memory to the device.
// The bus wants few, large copies, and the first of them soon. So a slice, which crosses in one
// copy, is cut into parts that threads fill together.
class Stager {
 public:
  Stager(const Request& request, const Layout& layout, StagingPool& pool, Way way);

  void add(uint32_t buffer) { slices_.add(request_->leaves, *layout_, buffer); }
  // Follows the last add(). `buffers` has the address of each of the layout's buffers.
  void plan(std::span<std::byte* const> buffers, int threads);

  bool uses_pool() const { return !target_->is_host() && request_->options.pinned_staging; }
  size_t slices() const { return loads_.size(); }
  size_t parts(size_t slice) const { return slices_.parts(slice); }

  // Each slice passes through these in order. Threads may work on different slices at once, and
  // fill different parts of one, or different shares of a part.
  void find_memory(size_t slice);
  void fill(size_t slice, size_t part, Share share);
  // Optional. Starts the copy of all up to the end of this part, which must have been filled.
  void send_through(size_t slice, size_t part);
  void send(size_t slice);
  // Also after a failure. The memory is not reused for as long as a copy reads it.
  void release(size_t slice) noexcept;

  // After all slices: the event that follows the only one, if there was just one.
  EventPtr only_slice_sent() const { return only_slice_sent_; }

 private:
  // A slice on its way through staging memory.
  struct Load {
    // Of its spans, those that copies have been started for.
    size_t sent = 0;
    std::optional<StagingPool::Block> block;
    std::vector<std::byte> pageable;
    // A copy may be reading the memory, and no event tells when it ends.
    bool unguarded = false;

    std::byte* memory() { return block ? block->data() : pageable.data(); }
  };

  Stores stores_for(size_t threads) const;
  std::byte* target_of(const Span& span) const { return buffers_[span.buffer] + span.offset; }
  void launch(std::span<const Span> spans, const std::byte* memory) const;
  void queue(std::span<const Span> spans, const std::byte* memory) const;

  const Request* request_;
  const Layout* layout_;
  StagingPool* pool_;
  Device* target_;
  Way way_;
  Stores stores_ = Stores::kStreaming;
  Slices slices_;
  std::span<std::byte* const> buffers_;
  std::vector<Load> loads_;
  EventPtr only_slice_sent_;
};

}  // namespace mtc
