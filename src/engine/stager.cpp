#include "engine/stager.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <exception>

#include "device/backoff.h"
#include "plan/limits.h"
#include "plan/stream_copy.h"

namespace mtc {
namespace {

// What one thread fills at a time.
constexpr int64_t kSpanBytes = 256 * kKiB;
// A lone thread sends this much at a time, so that the bus works while it stages the rest.
constexpr int64_t kEagerBytes = 192 * kKiB;
// Streaming stores and the bus compete for memory, and hold both to three quarters of the wire.
// Demoted ones do not, but it takes this many threads to make up for their cost.
constexpr int kThreadsToDemote = 10;

Slices::Sizes sizes_for(const Request& request, int64_t block_bytes, bool cheap) {
  // Threads send a slice only once it is full, and the bus is idle until the first one is.
  const bool starts_small = !cheap && !request.target.device->is_host();
  return {.first_slice = starts_small ? std::min(kMiB, block_bytes) : block_bytes,
          .slice = block_bytes,
          .span = cheap ? kEagerBytes : kSpanBytes};
}

int64_t staged_end(const Span& span) {
  return span.staged_at + span.bytes;
}

intptr_t address(const std::byte* data) {
  return reinterpret_cast<intptr_t>(data);
}

}  // namespace

Stager::Stager(const Request& request, const Layout& layout, StagingPool& pool, bool cheap)
    : request_(&request),
      layout_(&layout),
      pool_(&pool),
      target_(request.target.device),
      cheap_(cheap),
      slices_(sizes_for(request, pool.block_bytes(), cheap)) {}

void Stager::plan(std::span<std::byte* const> buffers) {
  buffers_ = buffers;
  for (size_t slice = 0; slice < slices_.size(); ++slice) {
    const int64_t bytes = staged_end(slices_[slice].back());
    const int64_t threads = cheap_ ? 1 : round_up(bytes, kSpanBytes) / kSpanBytes;
    slice_of_step_.insert(slice_of_step_.end(), threads, slice);
  }
  shared_ = RecycledVector<SharedSlice>(cheap_ ? 0 : slices_.size());
}

void Stager::step(size_t step) {
  const size_t slice = slice_of_step_[step];
  if (cheap_) {
    stage_alone(slices_[slice]);
  } else {
    ++threads_at_work_;
    const auto leave = c10::make_scope_exit([&] { --threads_at_work_; });
    stage_with_others(slices_[slice], shared_[slice]);
  }
}

void Stager::find_memory(std::span<const Span> spans, Memory& memory) {
  if (target_->is_host()) {
    return;
  }
  if (request_->options.pinned_staging) {
    pool_->reserve(*target_, slices_.size());
    memory.block.emplace(*pool_);
  } else {
    memory.pageable.resize(staged_end(spans.back()));
  }
}

Stores Stager::stores() const {
  if (target_->is_host()) {
    return cheap_ ? Stores::kCached : Stores::kStreaming;
  }
  const bool demote =
      request_->options.pinned_staging && threads_at_work_ >= kThreadsToDemote && can_demote();
  return demote ? Stores::kDemoted : Stores::kStreaming;
}

void Stager::fill(const Span& span, Memory& memory) const {
  std::byte* into = target_->is_host() ? target_of(span) : memory.data() + span.staged_at;
  if (request_->file) {
    const Leaf& leaf = request_->leaves[span.first_leaf];
    request_->file->read(leaf.file_offset + span.offset, into, span.bytes);
  } else {
    fill_span(request_->leaves, *layout_, span, into, stores());
  }
}

// At most one copy for each buffer. See Note [Joined copies].
void Stager::queue(std::span<const Span> spans, Memory& memory) const {
  while (!target_->is_host() && !spans.empty()) {
    const Span& first = spans.front();
    std::optional<int64_t> reach;
    const auto joins = [&](const Span& span) {
      if (span.buffer == first.buffer) {
        return true;
      }
      if (address(target_of(span)) - address(target_of(first)) !=
          span.staged_at - first.staged_at) {
        return false;
      }
      reach = reach ? reach : target_->copy_reach(target_of(first));
      return staged_end(span) - first.staged_at <= *reach;
    };
    const size_t count = std::ranges::find_if_not(spans, joins) - spans.begin();
    target_->copy(target_of(first), memory.data() + first.staged_at,
                  staged_end(spans[count - 1]) - first.staged_at, target_->stream(Lane::kFree));
    spans = spans.subspan(count);
  }
}

// Keeps the memory from reuse for as long as the copies read it, also if one of them fails.
template <typename Queue>
void Stager::send(Memory& memory, Queue queue_copies) {
  if (target_->is_host()) {
    queue_copies();
    return;
  }
  const c10::Stream stream = target_->stream(Lane::kFree);
  auto drain = c10::make_scope_exit([&] { target_->drain(stream); });
  queue_copies();
  if (memory.block) {
    EventPtr sent = target_->record(stream);
    if (slices_.size() == 1) {
      only_slice_sent_ = sent;
    }
    memory.block->read_until(std::move(sent));
    drain.release();
  }
}

void Stager::stage_alone(std::span<const Span> spans) {
  Memory memory;
  find_memory(spans, memory);
  send(memory, [&] {
    const Span* unsent = spans.data();
    for (const Span& span : spans) {
      fill(span, memory);
      if (&span == &spans.back() || staged_end(span) - unsent->staged_at >= kEagerBytes) {
        queue({unsent, &span + 1}, memory);
        unsent = &span + 1;
      }
    }
  });
}

// See Note [Shared slices].
void Stager::stage_with_others(std::span<const Span> spans, SharedSlice& slice) {
  std::exception_ptr error;
  const auto attempt = [&](const auto& work) {
    try {
      if (!slice.failed.load()) {
        work();
      }
    } catch (...) {
      error = std::current_exception();
      slice.failed.store(true);
    }
  };
  size_t ours = 0;
  for (size_t span = slice.claimed++; span < spans.size(); span = slice.claimed++, ++ours) {
    if (span == 0) {
      attempt([&] { find_memory(spans, slice.memory); });
      slice.open.store(true);
    }
    for (Backoff backoff; !slice.open.load(); backoff.pause()) {
    }
    attempt([&] { fill(spans[span], slice.memory); });
  }
  if (ours > 0 && slice.ended.fetch_add(ours) + ours == spans.size()) {
    attempt([&] { send(slice.memory, [&] { queue(spans, slice.memory); }); });
    slice.memory.block.reset();
    slice.memory.pageable = std::vector<std::byte>();
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace mtc
