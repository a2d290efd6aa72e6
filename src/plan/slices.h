#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "plan/leaf.h"

namespace mtc {

// A range of one buffer that one thread fills in one go. It never splits an element.
struct Span {
  uint32_t buffer;
  // The first leaf that ends past `offset`.
  uint32_t first_leaf;
  int64_t offset;
  int64_t bytes;
  // Where the span lies in its slice's staging block.
  int64_t staged_at;
};

// Cuts buffers into slices: runs of spans that fit one staging block. In a slice, the spans of
// one buffer are adjacent, and each buffer starts on a granule.
class Slices {
 public:
  // Both sizes are multiples of the granule.
  Slices(int64_t slice_bytes, int64_t span_bytes)
      : slice_bytes_(slice_bytes), span_bytes_(span_bytes) {}

  void add(const LeafList& leaves, const Layout& layout, uint32_t buffer);

  size_t size() const { return starts_.size(); }
  std::span<const Span> operator[](size_t slice) const;

 private:
  int64_t slice_bytes_;
  int64_t span_bytes_;
  int64_t room_ = 0;
  RecycledVector<Span> spans_;
  std::vector<size_t> starts_;
};

}  // namespace mtc
