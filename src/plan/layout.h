#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "plan/leaf.h"
#include "plan/options.h"

namespace mtc {

inline constexpr uint32_t kNoLeaf = std::numeric_limits<uint32_t>::max();

// One allocation on the target: a large leaf, or packed leaves of one dtype from one device.
struct Buffer {
  int64_t bytes;
  uint32_t first_leaf;
  uint32_t last_leaf;
  bool packed;
};

struct Place {
  int64_t offset;
  uint32_t buffer;
  // The leaf that follows in the same buffer.
  uint32_t next_leaf;
};

// Gives every leaf a place in a buffer.
class Layout {
 public:
  Layout() = default;
  // With `apart`, leaves that are outputs share no buffer, even if they are small.
  Layout(const LeafList& leaves, const Options& options, bool apart = false);

  const std::vector<Buffer>& buffers() const { return buffers_; }
  const Place& place(size_t leaf) const { return places_[leaf]; }

  // Where the buffer's bytes already lie, laid out as it wants them, or null.
  const std::byte* ready_made(const LeafList& leaves, const Buffer& buffer) const;

 private:
  uint32_t open_buffer(uint32_t index, const Leaf& leaf);
  bool append(uint32_t buffer, uint32_t index, const Leaf& leaf, const Options& options);

  std::vector<Buffer> buffers_;
  std::vector<Place> places_;
};

}  // namespace mtc
