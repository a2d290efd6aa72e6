#include "plan/gather.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "plan/cast.h"
#include "plan/stream_copy.h"
#include "plan/strides.h"

namespace mtc {
namespace {

// A strided source as nested loops over runs of adjacent bytes, innermost loop first.
struct Loops {
  int64_t run_bytes;
  Dims counts;
  Dims steps;
};

// For a leaf that has `rows`, these are the loops within one row.
Loops loops_over(const LeafList& leaves, const Leaf& leaf) {
  const c10::IntArrayRef sizes = leaves.sizes(leaf);
  const c10::IntArrayRef steps = leaves.source_byte_strides(leaf);
  Loops loops{.run_bytes = leaf.element_size, .counts = {}, .steps = {}};
  for (const int64_t dim : dims_by_stride(sizes, leaves.output_strides(leaf))) {
    if (dim == 0 && leaf.rows != nullptr) {
      continue;
    }
    if (loops.counts.empty() && steps[dim] == loops.run_bytes) {
      loops.run_bytes *= sizes[dim];
    } else if (!loops.counts.empty() && steps[dim] == loops.steps.back() * loops.counts.back()) {
      loops.counts.back() *= sizes[dim];
    } else {
      loops.counts.push_back(sizes[dim]);
      loops.steps.push_back(steps[dim]);
    }
  }
  if (loops.counts.empty()) {
    loops.counts.push_back(1);
    loops.steps.push_back(0);
  }
  return loops;
}

// With a size known at compile time, each copy is one load and one store.
template <int64_t kFixedBytes>
void copy_runs_of(std::byte* into, const std::byte* from, int64_t count, int64_t step,
                  int64_t run_bytes) {
  const int64_t bytes = kFixedBytes != 0 ? kFixedBytes : run_bytes;
  for (int64_t run = 0; run < count; ++run) {
    std::memcpy(into + (run * bytes), from + (run * step), bytes);
  }
}

auto run_copier(int64_t run_bytes) {
  switch (run_bytes) {
    case 1:
      return copy_runs_of<1>;
    case 2:
      return copy_runs_of<2>;
    case 4:
      return copy_runs_of<4>;
    case 8:
      return copy_runs_of<8>;
    case 16:
      return copy_runs_of<16>;
    default:
      return copy_runs_of<0>;
  }
}

void gather_strided(const Loops& loops, const std::byte* data, int64_t begin, int64_t end,
                    std::byte* into) {
  const auto copy_runs = run_copier(loops.run_bytes);
  Dims index(loops.counts.size());
  int64_t at = 0;
  int64_t run = begin / loops.run_bytes;
  for (size_t dim = 0; run > 0; ++dim) {
    index[dim] = run % loops.counts[dim];
    at += index[dim] * loops.steps[dim];
    run /= loops.counts[dim];
  }
  int64_t skip = begin % loops.run_bytes;
  for (int64_t left = end - begin; left > 0;) {
    int64_t runs = loops.counts[0] - index[0];
    int64_t bytes = runs * loops.run_bytes;
    if (skip != 0 || left < loops.run_bytes) {
      runs = 1;
      bytes = std::min(left, loops.run_bytes - skip);
      std::memcpy(into, data + at + skip, bytes);
      skip = 0;
    } else {
      if (bytes > left) {
        runs = left / loops.run_bytes;
        bytes = runs * loops.run_bytes;
      }
      copy_runs(into, data + at, runs, loops.steps[0], loops.run_bytes);
    }
    into += bytes;
    left -= bytes;
    index[0] += runs;
    at += runs * loops.steps[0];
    for (size_t dim = 0; dim + 1 < index.size() && index[dim] == loops.counts[dim]; ++dim) {
      at += loops.steps[dim + 1] - (loops.counts[dim] * loops.steps[dim]);
      index[dim] = 0;
      ++index[dim + 1];
    }
  }
}

void gather_rows(const LeafList& leaves, const Leaf& leaf, int64_t begin, int64_t end,
                 std::byte* into) {
  constexpr int64_t kMostPrefetched = 512;
  const Loops loops = loops_over(leaves, leaf);
  const int64_t count = leaves.sizes(leaf)[0];
  const int64_t step = leaves.source_byte_strides(leaf)[0];
  const int64_t row_bytes = leaf.bytes / count;
  const int64_t ahead = row_bytes <= kCacheLine ? 32 : 12;
  const int64_t last = (end - 1) / row_bytes;
  int64_t skip = begin % row_bytes;
  for (int64_t row = begin / row_bytes, later = row, left = end - begin; left > 0; ++row) {
    for (; later <= std::min(row + ahead, last); ++later) {
      for (int64_t at = 0; at < std::min(loops.run_bytes, kMostPrefetched); at += kCacheLine) {
        __builtin_prefetch(leaf.data + (leaf.rows[later] * step) + at);
      }
    }
    const std::byte* from = leaf.data + (leaf.rows[row] * step);
    const int64_t bytes = std::min(left, row_bytes - skip);
    if (loops.run_bytes == row_bytes) {
      std::memcpy(into, from + skip, bytes);
    } else {
      gather_strided(loops, from, skip, skip + bytes, into);
    }
    into += bytes;
    left -= bytes;
    skip = 0;
  }
}

// Small leaves lie scattered, where the hardware cannot guess them.
constexpr int64_t kPrefetchBytes = 2 * kKiB;

void prefetch(const Leaf& leaf) {
  const int64_t bytes = leaf.flat || leaf.source_is_flat ? std::min(leaf.bytes, kPrefetchBytes) : 1;
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(leaf.data + offset);
  }
}

void swap_bytes(const Leaf& leaf, std::byte* data, int64_t bytes) {
  const int64_t width = c10::isComplexType(leaf.dtype) ? leaf.element_size / 2 : leaf.element_size;
  for (int64_t at = 0; at < bytes; at += width) {
    std::reverse(data + at, data + at + width);
  }
}

constexpr int64_t kWorthStreaming = 32 * kKiB;

void copy_flat(std::byte* into, const std::byte* from, int64_t bytes, Stores stores) {
  if (stores == Stores::kStreaming && bytes >= kWorthStreaming) {
    stream_copy(into, from, bytes);
  } else if (stores == Stores::kDemoted && bytes >= kWorthStreaming) {
    demoting_copy(into, from, bytes);
  } else {
    std::memcpy(into, from, bytes);
  }
}

// In pieces that stay in the nearest caches between the gather, the cast and the store.
[[gnu::noinline]] void gather_and_cast(const LeafList& leaves, const Leaf& leaf, int64_t begin,
                                       int64_t end, std::byte* into, Stores stores) {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init)
  alignas(kCacheLine) std::array<std::byte, kWorthStreaming> gathered;
  alignas(kCacheLine) std::array<std::byte, kWorthStreaming> converted;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  const Leaf source = leaf.source();
  const int64_t size = source.element_size;
  const int64_t piece =
      kWorthStreaming / std::max<int64_t>(leaf.element_size, source.flat ? 1 : size);
  for (int64_t at = begin / leaf.element_size; at < end / leaf.element_size; at += piece) {
    const int64_t count = std::min(piece, (end / leaf.element_size) - at);
    const int64_t bytes = count * leaf.element_size;
    if (!source.flat) {
      gather(leaves, source, at * size, (at + count) * size, gathered.data(), Stores::kCached);
    }
    const bool bypasses_cache = stores != Stores::kCached && bytes == kWorthStreaming;
    cast(source.dtype, source.flat ? source.data + (at * size) : gathered.data(), leaf.dtype,
         bypasses_cache ? converted.data() : into, count);
    if (bypasses_cache) {
      stream_copy(into, converted.data(), bytes);
    }
    into += bytes;
  }
}

}  // namespace

void gather(const LeafList& leaves, const Leaf& leaf, int64_t begin, int64_t end, std::byte* into,
            Stores stores) {
  const int64_t bytes = end - begin;
  if (bytes == 0) {
    return;
  }
  if (leaf.flat) {
    copy_flat(into, leaf.data + begin, bytes, stores);
  } else if (leaf.dtype != leaf.source_dtype) {
    gather_and_cast(leaves, leaf, begin, end, into, stores);
  } else if (leaf.rows != nullptr) {
    gather_rows(leaves, leaf, begin, end, into);
  } else {
    gather_strided(loops_over(leaves, leaf), leaf.data, begin, end, into);
    if (leaf.byte_swapped) {
      swap_bytes(leaf, into, bytes);
    }
  }
}

void fill_span(const LeafList& leaves, const Layout& layout, const Span& span, std::byte* into,
               Stores stores) {
  const int64_t end = span.offset + span.bytes;
  int64_t filled = span.offset;
  uint32_t ahead = span.first_leaf;
  const auto zero_up_to = [&](int64_t offset) {
    // The usual gap takes one store and no guess. What it zeroes past the gap is written later.
    constexpr int64_t kUsualGap = 16;
    if (offset - filled <= kUsualGap && end - filled >= kUsualGap && offset >= filled) {
      std::memset(into + (filled - span.offset), 0, kUsualGap);
    } else if (offset > filled) {
      std::memset(into + (filled - span.offset), 0, offset - filled);
    }
    filled = std::max(filled, offset);
  };
  for (uint32_t index = span.first_leaf; index != kNoLeaf;) {
    const Place& place = layout.place(index);
    if (place.offset >= end) {
      break;
    }
    for (; ahead != kNoLeaf && layout.place(ahead).offset < place.offset + kPrefetchBytes;
         ahead = layout.place(ahead).next_leaf) {
      prefetch(leaves[ahead]);
    }
    zero_up_to(place.offset);
    const Leaf& leaf = leaves[index];
    const int64_t stop = std::min(end, place.offset + leaf.bytes);
    std::byte* const to = into + (filled - span.offset);
    if (leaf.flat && stop > filled) {
      copy_flat(to, leaf.data + (filled - place.offset), stop - filled, stores);
    } else {
      gather(leaves, leaf, filled - place.offset, stop - place.offset, to, stores);
    }
    filled = stop;
    index = place.next_leaf;
  }
  zero_up_to(end);
}

}  // namespace mtc
