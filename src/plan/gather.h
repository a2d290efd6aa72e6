#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/layout.h"
#include "plan/leaf.h"
#include "plan/slices.h"

namespace mtc {

enum class Stores : uint8_t {
  kCached,
  // Past the cache: for more data than it holds, which this core will not read again.
  kStreaming,
  // Into the cache that all cores share: for a small, reused buffer that a device reads next.
  kDemoted,
};

// Writes the bytes [begin, end) of a host leaf's output to `into`. Both bounds are whole elements.
void gather(const LeafList& leaves, const Leaf& leaf, int64_t begin, int64_t end, std::byte* into,
            Stores stores);

// Writes a span of host leaves to `into`, with zeros between them.
void fill_span(const LeafList& leaves, const Layout& layout, const Span& span, std::byte* into,
               Stores stores);

}  // namespace mtc
