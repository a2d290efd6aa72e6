#pragma once

#include <cstddef>
#include <vector>

namespace mtc {

// Host memory for a transfer's tables, kept for the next transfer. Before glibc serves a request
// of 1 KiB or more, it merges every small chunk freed since the last one. After a batch of small
// tensors has been dropped, that takes tens of microseconds, and slows the small
// requests that follow. At most 4 MiB is kept.
void* take_recycled(size_t bytes);
void recycle(void* memory, size_t bytes) noexcept;

template <typename T>
struct RecyclingAllocator {
  using value_type = T;

  RecyclingAllocator() = default;
  template <typename Other>
  explicit RecyclingAllocator(const RecyclingAllocator<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(take_recycled(count * sizeof(T))); }
  void deallocate(T* memory, size_t count) noexcept { recycle(memory, count * sizeof(T)); }
  bool operator==(const RecyclingAllocator&) const = default;
};

// For a table that has an entry for each leaf.
template <typename T>
using RecycledVector = std::vector<T, RecyclingAllocator<T>>;

}  // namespace mtc
