#pragma once

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "plan/leaf.h"

namespace mtc {

// A range of one buffer. It never splits an element.
struct Span {
  uint32_t buffer;
  // The first leaf that ends past `offset`.
  uint32_t first_leaf;
  int64_t offset;
  int64_t bytes;
  // Where the span lies in its slice's staging block.
  int64_t staged_at;
};

// One of `count` about equal pieces.
struct Share {
  size_t index = 0;
  size_t count = 1;
};

// It may be empty. Two shares of a span have no cache line in common.
Span share_of(const LeafList& leaves, const Layout& layout, const Span& span, Share share);

// Cuts buffers into slices: runs of spans that fit one staging block. In a slice, the spans of
// one buffer are adjacent, and each buffer starts on a granule. A part is a run of one slice's
// spans that is worth a thread's while.
class Slices {
 public:
  // In multiples of the granule. Slices grow by the size of the first. A span is no larger than
  // `part`, and a part ends once it has reached that size.
  struct Sizes {
    int64_t first_slice;
    int64_t slice;
    int64_t part;
  };

  explicit Slices(Sizes sizes) : sizes_(sizes) {}

  void add(const LeafList& leaves, const Layout& layout, uint32_t buffer);

  size_t size() const { return first_parts_.size(); }
  std::span<const Span> operator[](size_t slice) const;

  size_t all_parts() const { return first_spans_.size(); }
  size_t parts(size_t slice) const;
  std::span<const Span> part(size_t slice, size_t part) const;

 private:
  std::span<const Span> spans_of(size_t first_part, size_t parts) const;

  Sizes sizes_;
  // Of the latest slice.
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  std::vector<Span> spans_;
  c10::SmallVector<size_t, 8> first_spans_;  // of each part
  c10::SmallVector<size_t, 1> first_parts_;  // of each slice
};

}  // namespace mtc
