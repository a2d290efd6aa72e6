#include "engine/stager.h"

#include <algorithm>

#include "plan/limits.h"
#include "plan/stream_copy.h"

namespace mtc {
namespace {

// What one thread fills at a time.
constexpr int64_t kPartBytes = 256 * kKiB;
// A lone thread sends this much at a time, so that the bus works while it stages the rest.
constexpr int64_t kEagerBytes = 192 * kKiB;
// Streaming stores and the bus compete for memory, and hold both to three quarters of the wire.
// Demoted ones do not, but it takes this many threads to make up for their cost.
constexpr size_t kThreadsToDemote = 10;

Slices::Sizes sizes_for(const Request& request, int64_t block_bytes, Way way) {
  if (way != Way::kGraph) {
    const bool is_eager = way == Way::kAlone && !request.in_callers_stream;
    return {.first_slice = block_bytes,
            .slice = block_bytes,
            .part = is_eager ? kEagerBytes : block_bytes};
  }
  // Threads send a slice only once it is full, and the bus is idle until the first one is.
  const bool starts_small = !request.target.device->is_host();
  return {.first_slice = starts_small ? std::min(kMiB, block_bytes) : block_bytes,
          .slice = block_bytes,
          .part = kPartBytes};
}

int64_t staged_end(const Span& span) {
  return span.staged_at + span.bytes;
}

intptr_t address(const std::byte* data) {
  return reinterpret_cast<intptr_t>(data);
}

}  // namespace

Stager::Stager(const Request& request, const Layout& layout, StagingPool& pool, Way way)
    : request_(&request),
      layout_(&layout),
      pool_(&pool),
      target_(request.target.device),
      way_(way),
      slices_(sizes_for(request, pool.block_bytes(), way)) {}

void Stager::plan(std::span<std::byte* const> buffers, int threads) {
  buffers_ = buffers;
  const size_t open_parts = pool_->most_to_fill() * pool_->block_bytes() / kPartBytes;
  stores_ = stores_for(std::min({static_cast<size_t>(threads), slices_.all_parts(), open_parts}));
  loads_ = std::vector<Load>(slices_.size());
}

Stores Stager::stores_for(size_t threads) const {
  if (target_->is_host()) {
    return way_ == Way::kGraph ? Stores::kStreaming : Stores::kCached;
  }
  const bool demote = uses_pool() && threads >= kThreadsToDemote && can_demote();
  return demote ? Stores::kDemoted : Stores::kStreaming;
}

void Stager::find_memory(size_t slice) {
  if (uses_pool()) {
    pool_->reserve(*target_, slices_.size());
    loads_[slice].block.emplace(*pool_);
  } else if (!target_->is_host()) {
    loads_[slice].pageable.resize(staged_end(slices_[slice].back()));
  }
}

void Stager::fill(size_t slice, size_t part, Share share) {
  for (const Span& whole : slices_.part(slice, part)) {
    const Span span = share.count == 1 ? whole : share_of(request_->leaves, *layout_, whole, share);
    std::byte* into =
        target_->is_host() ? target_of(span) : loads_[slice].memory() + span.staged_at;
    if (request_->file) {
      const Leaf& leaf = request_->leaves[span.first_leaf];
      request_->file->read(leaf.file_offset + span.offset, into, span.bytes);
    } else {
      fill_span(request_->leaves, *layout_, span, into, stores_);
    }
  }
}

void Stager::send_through(size_t slice, size_t part) {
  if (target_->is_host()) {
    return;
  }
  Load& load = loads_[slice];
  const std::span<const Span> unsent(slices_[slice].begin() + static_cast<ptrdiff_t>(load.sent),
                                     slices_.part(slice, part).end());
  load.unguarded = true;
  load.sent += unsent.size();
  if (request_->in_callers_stream) {
    launch(unsent, load.memory());
  } else {
    queue(unsent, load.memory());
  }
}

void Stager::send(size_t slice) {
  send_through(slice, parts(slice) - 1);
  Load& load = loads_[slice];
  if (load.block) {
    EventPtr sent = target_->record(request_->staging_stream());
    if (slices_.size() == 1) {
      only_slice_sent_ = sent;
    }
    load.block->read_until(std::move(sent));
    load.unguarded = false;
  }
}

void Stager::release(size_t slice) noexcept {
  Load& load = loads_[slice];
  if (load.unguarded) {
    target_->drain(request_->staging_stream());
  }
  load.block.reset();
  load.pageable = std::vector<std::byte>();
}

void Stager::launch(std::span<const Span> spans, const std::byte* memory) const {
  c10::SmallVector<Range, 8> ranges;
  for (const Span& span : spans) {
    ranges.push_back({.from = memory + span.staged_at,
                      .into = target_of(span),
                      .bytes = static_cast<uint32_t>(span.bytes),
                      .zeros = 0});
  }
  if (!ranges.empty()) {
    target_->copy_ranges(ranges, request_->staging_stream());
  }
}

// At most one copy for each buffer. See Note [Joined copies].
void Stager::queue(std::span<const Span> spans, const std::byte* memory) const {
  const bool may_join = !request_->output_memory || request_->output_memory->owns_padding();
  while (!spans.empty()) {
    const Span& first = spans.front();
    std::optional<int64_t> reach;
    const auto joins = [&](const Span& span) {
      if (span.buffer == first.buffer) {
        return true;
      }
      if (!may_join || address(target_of(span)) - address(target_of(first)) !=
                           span.staged_at - first.staged_at) {
        return false;
      }
      reach = reach ? reach : target_->copy_reach(target_of(first));
      return staged_end(span) - first.staged_at <= *reach;
    };
    const size_t count = std::ranges::find_if_not(spans, joins) - spans.begin();
    target_->copy(target_of(first), memory + first.staged_at,
                  staged_end(spans[count - 1]) - first.staged_at, target_->stream(Lane::kFree));
    spans = spans.subspan(count);
  }
}

}  // namespace mtc
