#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "plan/leaf.h"
#include "plan/options.h"

namespace mtc {

// A batch as one block of bytes: a header, the range of each buffer, the outline of its structure,
// a record for each array, and the arrays, laid out as their buffers on the GPU will be. The block
// passes between processes of one build and is never stored.

enum class NodeKind : uint8_t {
  kTensor,
  kNumpy,
  kObject,    // the same object comes out
  kExcluded,  // the same, and nobody looks at it
  kList,
  kTuple,
  kDict,
  kOrderedDict,
  // The object of these two is their class.
  kNamedTuple,
  kDataclass,
  kCustom,  // any other container; its object rebuilds it
  kPad,     // its children are the items, and its object is its style
  kImages,  // its children are the blobs that no earlier node has, and its object describes it
};

constexpr bool is_array(NodeKind kind) {
  return kind <= NodeKind::kNumpy;
}

constexpr bool is_container(NodeKind kind) {
  return kind >= NodeKind::kList;
}

constexpr bool has_object(NodeKind kind) {
  return kind == NodeKind::kObject || kind == NodeKind::kExcluded || kind >= NodeKind::kNamedTuple;
}

constexpr bool needs_keys(NodeKind kind) {
  return kind == NodeKind::kDict || kind == NodeKind::kOrderedDict || kind == NodeKind::kDataclass;
}

inline constexpr uint32_t kNoObject = std::numeric_limits<uint32_t>::max();

// One node of the structure, in pre-order. Objects and keys index a list that travels beside it.
struct OutlineNode {
  uint32_t kind;
  uint32_t children;
  uint32_t key;
  uint32_t object;
};

class BlockWriter {
 public:
  BlockWriter(std::span<const OutlineNode> outline, const LeafList& leaves, const Options& options);

  int64_t bytes() const { return bytes_; }
  int64_t offset_of(size_t leaf) const;
  // Leaves with no data, each in a buffer of its own, are the caller's to fill.
  void write(std::byte* block) const;

 private:
  std::span<const OutlineNode> outline_;
  const LeafList* leaves_;
  Layout layout_;
  std::vector<int64_t> buffer_offsets_;
  int64_t bytes_ = 0;
};

// The buffers of a block that is aligned to 16 bytes, in the order of their addresses. Throws
// std::runtime_error if one lies outside it.
std::vector<std::span<const std::byte>> buffers_of(std::span<const std::byte> block);

// Checks everything that it reads, and throws std::runtime_error on a block that is not sound.
class BlockReader {
 public:
  // `block` is aligned to 16 bytes. `objects` is the length of the list beside it.
  BlockReader(std::span<const std::byte> block, size_t objects);

  // One whole tree, no deeper than kMaxNesting, whose indexes are in range.
  std::span<const OutlineNode> outline() const { return outline_; }
  size_t arrays() const { return arrays_; }
  // Called once for each array node, in order. The array is dense and lies inside the block.
  ArrayView next_array();

 private:
  void check_outline(size_t objects);

  std::span<const std::byte> block_;
  std::span<const OutlineNode> outline_;
  std::span<const int64_t> records_;
  size_t arrays_ = 0;
};

}  // namespace mtc
