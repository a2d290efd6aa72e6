#include "plan/slices.h"

#include <algorithm>

#include "plan/limits.h"

namespace mtc {
namespace {

uint32_t first_leaf_past(const LeafList& leaves, const Layout& layout, uint32_t leaf,
                         int64_t offset) {
  while (leaf != kNoLeaf && layout.place(leaf).offset + leaves[leaf].bytes <= offset) {
    leaf = layout.place(leaf).next_leaf;
  }
  return leaf;
}

}  // namespace

Span share_of(const LeafList& leaves, const Layout& layout, const Span& span, Share share) {
  const auto bound = [&](size_t index) {
    const auto exact = static_cast<int64_t>(span.bytes * index / share.count);
    return std::min(round_up(exact, kCacheLine), span.bytes);
  };
  const int64_t begin = bound(share.index);
  return {.buffer = span.buffer,
          .first_leaf = first_leaf_past(leaves, layout, span.first_leaf, span.offset + begin),
          .offset = span.offset + begin,
          .bytes = bound(share.index + 1) - begin,
          .staged_at = span.staged_at + begin};
}

void Slices::add(const LeafList& leaves, const Layout& layout, uint32_t buffer) {
  const int64_t total = layout.buffers()[buffer].bytes;
  uint32_t leaf = layout.buffers()[buffer].first_leaf;
  // Cutting such a buffer in two would cost a copy, and the gap on the bus before it.
  const bool stays_whole = total <= sizes_.slice && std::min(used_, total) >= sizes_.first_slice;
  for (int64_t offset = 0; offset < total;) {
    const int64_t bytes = std::min({total - offset, sizes_.part, sizes_.first_slice});
    if (used_ + (offset == 0 && stays_whole ? total : bytes) > capacity_) {
      first_parts_.push_back(first_spans_.size());
      capacity_ = std::min(capacity_ + sizes_.first_slice, sizes_.slice);
      used_ = 0;
    }
    if (used_ == 0 || used_ - spans_[first_spans_.back()].staged_at >= sizes_.part) {
      first_spans_.push_back(spans_.size());
    }
    leaf = first_leaf_past(leaves, layout, leaf, offset);
    spans_.push_back({.buffer = buffer,
                      .first_leaf = leaf,
                      .offset = offset,
                      .bytes = bytes,
                      .staged_at = used_});
    used_ += round_up(bytes, kGranuleBytes);
    offset += bytes;
  }
}

std::span<const Span> Slices::operator[](size_t slice) const {
  return spans_of(first_parts_[slice], parts(slice));
}

size_t Slices::parts(size_t slice) const {
  return (slice + 1 < size() ? first_parts_[slice + 1] : all_parts()) - first_parts_[slice];
}

std::span<const Span> Slices::part(size_t slice, size_t part) const {
  return spans_of(first_parts_[slice] + part, 1);
}

std::span<const Span> Slices::spans_of(size_t first_part, size_t parts) const {
  const size_t next = first_part + parts;
  const size_t end = next < all_parts() ? first_spans_[next] : spans_.size();
  return std::span(spans_).first(end).subspan(first_spans_[first_part]);
}

}  // namespace mtc
