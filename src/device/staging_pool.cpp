#include "device/staging_pool.h"

#include <algorithm>
#include <bit>

#include "device/backoff.h"
#include "plan/limits.h"

namespace mtc {
namespace {

constexpr int64_t kBestBlockBytes = 4 * kMiB;
constexpr size_t kMinBlocks = 4;

}  // namespace

StagingPool::StagingPool(int64_t cap_bytes)
    : block_bytes_(
          std::clamp(cap_bytes / int64_t{kMinBlocks} / kMiB * kMiB, kMiB, kBestBlockBytes)),
      max_blocks_(std::max<size_t>(cap_bytes / block_bytes_, 1)) {}

size_t StagingPool::missing(size_t slices) const {
  const size_t wanted = std::min(max_blocks_, std::max(kMinBlocks, std::bit_ceil(2 * slices)));
  const std::scoped_lock lock(mutex_);
  return wanted - std::min(wanted, blocks_);
}

void StagingPool::reserve(Device& device, size_t slices) {
  if (missing(slices) == 0) {
    return;
  }
  // Pinning is slow, and small transfers go on with the blocks that exist.
  const std::scoped_lock growing(growth_);
  const size_t count = missing(slices);
  if (count == 0) {
    return;
  }
  c10::DataPtr slab = device.allocate_staging(static_cast<int64_t>(count) * block_bytes_);
  auto* data = static_cast<std::byte*>(slab.get());
  const std::scoped_lock lock(mutex_);
  free_.reserve(blocks_ + count);
  slabs_.push_back(std::move(slab));
  for (size_t block = 0; block < count; ++block) {
    free_.push_back(data + (block * block_bytes_));
  }
  blocks_ += count;
}

size_t StagingPool::most_to_fill() const {
  return std::clamp<size_t>(max_blocks_ / 2, 1, kMinBlocks);
}

std::byte* StagingPool::acquire() {
  for (Backoff backoff;; backoff.pause()) {
    const std::scoped_lock lock(mutex_);
    while (!in_flight_.empty() && in_flight_.front().event->done()) {
      free_.push_back(in_flight_.front().data);
      in_flight_.pop_front();
    }
    if (!free_.empty()) {
      std::byte* data = free_.back();
      free_.pop_back();
      return data;
    }
    // The oldest can be in a caller's stream, which got other work just after it was found idle.
    const auto is_read = [](const InFlight& block) { return block.event->done(); };
    if (const auto block = std::ranges::find_if(in_flight_, is_read); block != in_flight_.end()) {
      std::byte* data = block->data;
      in_flight_.erase(block);
      return data;
    }
  }
}

void StagingPool::release(std::byte* data, EventPtr read_until) {
  const std::scoped_lock lock(mutex_);
  if (read_until) {
    in_flight_.push_back({.data = data, .event = std::move(read_until)});
  } else {
    free_.push_back(data);
  }
}

int64_t StagingPool::bytes() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int64_t>(blocks_) * block_bytes_;
}

}  // namespace mtc
