#include "sources/block.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "plan/gather.h"
#include "plan/limits.h"
#include "plan/strides.h"

namespace mtc {
namespace {

struct Header {
  uint64_t buffers;
  uint64_t nodes;
  uint64_t record_words;
};

struct BufferRange {
  uint64_t offset;
  uint64_t bytes;
};

// A record is the offset, dtype and rank, then the sizes, then the strides.
constexpr size_t kFixedWords = 3;
constexpr int64_t kBufferAlignment = 256;

size_t record_words(const LeafList& leaves) {
  size_t words = 0;
  for (const Leaf& leaf : leaves) {
    words += kFixedWords + (size_t{2} * leaf.rank);
  }
  return words;
}

void require(bool holds, const char* flaw) {
  if (!holds) {
    throw std::runtime_error(std::string("a worker's packed batch is damaged: ") + flaw);
  }
}

Header header_of(std::span<const std::byte> block) {
  Header header{};
  require(block.size() >= sizeof(header), "it has no header");
  std::memcpy(&header, block.data(), sizeof(header));
  require(header.buffers <= (block.size() - sizeof(header)) / sizeof(BufferRange),
          "its list of buffers is cut short");
  return header;
}

size_t outline_offset(size_t buffers) {
  return sizeof(Header) + (buffers * sizeof(BufferRange));
}

}  // namespace

BlockWriter::BlockWriter(std::span<const OutlineNode> outline, const LeafList& leaves,
                         const Options& options)
    : outline_(outline),
      leaves_(&leaves),
      layout_(leaves, options),
      bytes_(static_cast<int64_t>(outline_offset(layout_.buffers().size()) + outline.size_bytes() +
                                  (record_words(leaves) * sizeof(int64_t)))) {
  for (const Buffer& buffer : layout_.buffers()) {
    buffer_offsets_.push_back(round_up(bytes_, kBufferAlignment));
    bytes_ = buffer_offsets_.back() + buffer.bytes;
  }
}

int64_t BlockWriter::offset_of(size_t leaf) const {
  const Place& place = layout_.place(leaf);
  return buffer_offsets_[place.buffer] + place.offset;
}

void BlockWriter::write(std::byte* block) const {
  const Header header{.buffers = buffer_offsets_.size(),
                      .nodes = outline_.size(),
                      .record_words = record_words(*leaves_)};
  std::memcpy(block, &header, sizeof(header));
  auto* range = reinterpret_cast<BufferRange*>(block + sizeof(header));
  for (size_t index = 0; index < header.buffers; ++index) {
    *range++ = {.offset = static_cast<uint64_t>(buffer_offsets_[index]),
                .bytes = static_cast<uint64_t>(layout_.buffers()[index].bytes)};
  }
  std::byte* outline = block + outline_offset(header.buffers);
  std::memcpy(outline, outline_.data(), outline_.size_bytes());
  auto* word = reinterpret_cast<int64_t*>(outline + outline_.size_bytes());
  for (size_t index = 0; index < leaves_->size(); ++index) {
    const Leaf& leaf = (*leaves_)[index];
    *word++ = offset_of(index);
    *word++ = static_cast<uint8_t>(leaf.dtype);
    *word++ = leaf.rank;
    word = std::ranges::copy(leaves_->sizes(leaf), word).out;
    word = std::ranges::copy(leaves_->output_strides(leaf), word).out;
  }
  for (uint32_t index = 0; index < layout_.buffers().size(); ++index) {
    const Buffer& buffer = layout_.buffers()[index];
    if (buffer.packed || (*leaves_)[buffer.first_leaf].data != nullptr) {
      const Span whole{.buffer = index,
                       .first_leaf = buffer.first_leaf,
                       .offset = 0,
                       .bytes = buffer.bytes,
                       .staged_at = 0};
      fill_span(*leaves_, layout_, whole, block + buffer_offsets_[index], Stores::kStreaming);
    }
  }
}

std::vector<std::span<const std::byte>> buffers_of(std::span<const std::byte> block) {
  const Header header = header_of(block);
  const std::span ranges(reinterpret_cast<const BufferRange*>(block.data() + sizeof(header)),
                         header.buffers);
  std::vector<std::span<const std::byte>> buffers;
  buffers.reserve(ranges.size());
  for (const auto [offset, bytes] : ranges) {
    require(offset <= block.size() && bytes <= block.size() - offset, "a buffer lies outside it");
    buffers.push_back(block.subspan(offset, bytes));
  }
  return buffers;
}

BlockReader::BlockReader(std::span<const std::byte> block, size_t objects) : block_(block) {
  const Header header = header_of(block);
  std::span<const std::byte> rest = block.subspan(outline_offset(header.buffers));
  require(header.nodes <= rest.size() / sizeof(OutlineNode), "its outline is cut short");
  outline_ = {reinterpret_cast<const OutlineNode*>(rest.data()), header.nodes};
  rest = rest.subspan(outline_.size_bytes());
  require(header.record_words <= rest.size() / sizeof(int64_t), "its records are cut short");
  records_ = {reinterpret_cast<const int64_t*>(rest.data()), header.record_words};
  check_outline(objects);
}

void BlockReader::check_outline(size_t objects) {
  struct Parent {
    uint32_t children_left;
    bool needs_keys;
  };
  std::vector<Parent> parents{{.children_left = 1, .needs_keys = false}};
  for (const OutlineNode& node : outline_) {
    require(!parents.empty(), "its outline goes on past the root");
    require(node.kind <= static_cast<uint32_t>(NodeKind::kImages), "a node is of no known kind");
    const auto kind = static_cast<NodeKind>(node.kind);
    require(has_object(kind) ? node.object < objects : node.object == kNoObject,
            "an object is missing");
    require(node.key < objects || (node.key == kNoObject && !parents.back().needs_keys),
            "a key is missing");
    require(is_container(kind) || node.children == 0, "a leaf has children");
    arrays_ += is_array(kind) ? 1 : 0;
    --parents.back().children_left;
    if (is_container(kind)) {
      require(parents.size() <= kMaxNesting, "it is nested too deeply");
      parents.push_back({.children_left = node.children, .needs_keys = needs_keys(kind)});
    }
    while (!parents.empty() && parents.back().children_left == 0) {
      parents.pop_back();
    }
  }
  require(parents.empty(), "its outline ends early");
}

ArrayView BlockReader::next_array() {
  require(records_.size() >= kFixedWords, "an array has no record");
  const int64_t offset = records_[0];
  const auto dtype_code = static_cast<uint64_t>(records_[1]);
  const auto rank = static_cast<size_t>(records_[2]);
  require(rank <= kMaxRank && records_.size() >= kFixedWords + (2 * rank), "a shape is cut short");
  require(dtype_code < static_cast<uint64_t>(c10::ScalarType::Undefined), "a dtype is unknown");
  ArrayView array;
  array.dtype = static_cast<c10::ScalarType>(dtype_code);
  array.sizes = {records_.data() + kFixedWords, rank};
  array.strides = {records_.data() + kFixedWords + rank, rank};
  array.element_size = static_cast<int64_t>(c10::elementSize(array.dtype));
  records_ = records_.subspan(kFixedWords + (2 * rank));

  const auto negative = [](int64_t value) { return value < 0; };
  require(
      std::ranges::none_of(array.sizes, negative) && std::ranges::none_of(array.strides, negative),
      "a shape is negative");
  int64_t bytes = 0;
  try {
    bytes = byte_count(array.sizes, array.element_size);
  } catch (const std::length_error&) {
    require(false, "an array is too large");
  }
  require(offset >= 0 && offset <= static_cast<int64_t>(block_.size()) - bytes,
          "an array lies outside it");
  require(bytes == 0 || is_dense(array.sizes, array.strides), "an array has gaps");
  array.data = block_.data() + offset;
  array.known_dense = true;
  return array;
}

}  // namespace mtc
