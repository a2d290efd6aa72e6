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
  // The most bytes of each, in multiples of the granule. Slices grow by the size of the first.
  struct Sizes {
    int64_t first_slice;
    int64_t slice;
    int64_t span;
  };

  explicit Slices(Sizes sizes) : sizes_(sizes) {}

  void add(const LeafList& leaves, const Layout& layout, uint32_t buffer);

  size_t size() const { return starts_.size(); }
  std::span<const Span> operator[](size_t slice) const;

 private:
  Sizes sizes_;
  // Of the latest slice.
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  RecycledVector<Span> spans_;
  std::vector<size_t> starts_;
};

}  // namespace mtc
