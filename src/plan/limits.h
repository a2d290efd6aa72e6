#pragma once

#include <cstddef>
#include <cstdint>

namespace mtc {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;

inline constexpr int64_t kCacheLine = 64;

// Leaves of up to this size share buffers.
inline constexpr int64_t kMaxPackedLeafBytes = 256 * kKiB;

// Up to this size, cold code and sleeping threads are much of what a batch costs a short step.
inline constexpr int64_t kMaxBriefGatherBytes = 4 * kMiB;

// The widest gap between two packed leaves.
inline constexpr int64_t kMaxPaddingBytes = 64 * kKiB;

// PyTorch's GPU allocator hands out multiples of this.
inline constexpr int64_t kGranuleBytes = 512;

// The GPU memory that all downloads together may take. See Note [Downloads].
inline constexpr int64_t kMaxBytesSetAside = 512 * kMiB;

// Input past these limits is refused.
inline constexpr size_t kMaxNesting = 1000;
inline constexpr size_t kMaxLeaves = size_t{1} << 20;
inline constexpr size_t kMaxNodes = size_t{1} << 24;
inline constexpr int64_t kMaxLeafBytes = int64_t{1} << 40;

// PyTorch's kernels stop at this rank. A tensor beyond it takes its own `.to()`.
inline constexpr size_t kMaxRank = 64;

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  if ((multiple & (multiple - 1)) == 0) {
    return (value + multiple - 1) & -multiple;
  }
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace mtc
