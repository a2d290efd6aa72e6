#pragma once

#include <atomic>
#include <span>

namespace mtc {

// A place for one block that waits for reuse. There is no lock, so a forked child can go on.
using Spare = std::atomic<void*>;

#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kKeepsSpares = false;  // A kept block would hide overflows and late uses.
#else
inline constexpr bool kKeepsSpares = true;
#endif

// Null if there is none.
inline void* take_spare(std::span<Spare> spares) noexcept {
  for (Spare& spare : spares) {
    if (spare.load(std::memory_order_relaxed) == nullptr) {
      continue;
    }
    if (void* block = spare.exchange(nullptr, std::memory_order_acquire)) {
      return block;
    }
  }
  return nullptr;
}

// Returns false if there is no room, and the block is then still the caller's.
inline bool keep_spare(std::span<Spare> spares, void* block) noexcept {
  for (Spare& spare : spares.first(kKeepsSpares ? spares.size() : 0)) {
    void* empty = nullptr;
    if (spare.load(std::memory_order_relaxed) == nullptr &&
        spare.compare_exchange_strong(empty, block, std::memory_order_release)) {
      return true;
    }
  }
  return false;
}

}  // namespace mtc
