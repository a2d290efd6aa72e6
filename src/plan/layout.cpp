#include "plan/layout.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>

namespace mtc {
namespace {

constexpr uint32_t kNoBuffer = std::numeric_limits<uint32_t>::max();

// Only leaves of one group share a buffer.
int group_of(const Leaf& leaf) {
  constexpr int kCarried = -2;
  constexpr int kMade = -3;
  if (leaf.carried) {
    return kCarried;
  }
  return leaf.origin == Origin::kMade ? kMade : leaf.device;
}

}  // namespace

Layout::Layout(const LeafList& leaves, const Options& options, bool apart) {
  // The buffer that each dtype is filling. A search would mispredict at every leaf of a mixed
  // batch.
  struct OpenBuffers {
    int group;
    std::array<uint32_t, c10::NumScalarTypes> by_dtype;
  };
  c10::SmallVector<OpenBuffers, 2> open;
  places_.reserve(leaves.size());
  for (uint32_t index = 0; index < leaves.size(); ++index) {
    const Leaf& leaf = leaves[index];
    if (!leaf.packed || (apart && !leaf.carried)) {
      open_buffer(index, leaf);
      continue;
    }
    const int group = group_of(leaf);
    auto* buffers = std::ranges::find(open, group, &OpenBuffers::group);
    if (buffers == open.end()) {
      buffers = &open.emplace_back();
      buffers->group = group;
      buffers->by_dtype.fill(kNoBuffer);
    }
    uint32_t& buffer = buffers->by_dtype.at(static_cast<size_t>(leaf.dtype));
    if (buffer == kNoBuffer || !append(buffer, index, leaf, options)) {
      buffer = open_buffer(index, leaf);
    }
  }
}

uint32_t Layout::open_buffer(uint32_t index, const Leaf& leaf) {
  const auto buffer = static_cast<uint32_t>(buffers_.size());
  buffers_.push_back(
      {.bytes = leaf.bytes, .first_leaf = index, .last_leaf = index, .packed = leaf.packed});
  places_.push_back({.offset = 0, .buffer = buffer, .next_leaf = kNoLeaf});
  return buffer;
}

bool Layout::append(uint32_t buffer, uint32_t index, const Leaf& leaf, const Options& options) {
  Buffer& into = buffers_[buffer];
  const int64_t offset = round_up(into.bytes, round_up(options.alignment, leaf.element_size));
  // A new buffer meets any alignment at offset 0, so a huge one costs no memory.
  if (offset + leaf.bytes > options.chunk_bytes || offset - into.bytes > kMaxPaddingBytes) {
    return false;
  }
  places_[into.last_leaf].next_leaf = index;
  places_.push_back({.offset = offset, .buffer = buffer, .next_leaf = kNoLeaf});
  into.last_leaf = index;
  into.bytes = offset + leaf.bytes;
  return true;
}

const std::byte* Layout::ready_made(const LeafList& leaves, const Buffer& buffer) const {
  const Leaf& first = leaves[buffer.first_leaf];
  if (!buffer.packed) {
    return first.flat ? first.data : nullptr;
  }
  for (uint32_t index = buffer.first_leaf; index != kNoLeaf; index = places_[index].next_leaf) {
    const Leaf& leaf = leaves[index];
    if (leaf.origin != Origin::kBlock || !leaf.flat ||
        leaf.data - first.data != places_[index].offset) {
      return nullptr;
    }
  }
  return first.data;
}

}  // namespace mtc
