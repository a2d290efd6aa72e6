#include "plan/slices.h"

#include <algorithm>

#include "plan/limits.h"

namespace mtc {

void Slices::add(const LeafList& leaves, const Layout& layout, uint32_t buffer) {
  const int64_t total = layout.buffers()[buffer].bytes;
  uint32_t leaf = layout.buffers()[buffer].first_leaf;
  for (int64_t offset = 0; offset < total;) {
    const int64_t bytes = std::min({total - offset, sizes_.span, sizes_.first_slice});
    if (used_ + bytes > capacity_) {
      starts_.push_back(spans_.size());
      capacity_ = std::min(capacity_ + sizes_.first_slice, sizes_.slice);
      used_ = 0;
    }
    while (leaf != kNoLeaf && layout.place(leaf).offset + leaves[leaf].bytes <= offset) {
      leaf = layout.place(leaf).next_leaf;
    }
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
  const size_t end = slice + 1 < starts_.size() ? starts_[slice + 1] : spans_.size();
  return std::span(spans_).subspan(starts_[slice], end - starts_[slice]);
}

}  // namespace mtc
