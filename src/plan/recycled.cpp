#include "plan/recycled.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <new>
#include <span>

namespace mtc {
namespace {

constexpr size_t kSmallest = 1024;
constexpr size_t kSizes = 10;
constexpr size_t kLargest = kSmallest << (kSizes - 1);
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMostOfOneSize = 0;  // Keeping a block would hide overflows and late uses.
#else
constexpr size_t kMostOfOneSize = 32;
#endif

using Spare = std::atomic<void*>;

bool is_kept(size_t bytes) {
  return kMostOfOneSize > 0 && bytes > kSmallest / 2 && bytes <= kLargest;
}

// The places for spare blocks of one size, which is a power of two.
std::span<Spare> spares_of(size_t size) {
  static std::array<std::array<Spare, kMostOfOneSize>, kSizes> spares{};
  return std::span(spares[std::countr_zero(size / kSmallest)])
      .first(std::min(kMostOfOneSize, kLargest / size));
}

}  // namespace

void* take_recycled(size_t bytes) {
  if (!is_kept(bytes)) {
    return ::operator new(bytes);
  }
  const size_t size = std::bit_ceil(bytes);
  for (Spare& spare : spares_of(size)) {
    if (spare.load(std::memory_order_relaxed) == nullptr) {
      continue;
    }
    if (void* memory = spare.exchange(nullptr, std::memory_order_acquire)) {
      return memory;
    }
  }
  return ::operator new(size);
}

void recycle(void* memory, size_t bytes) noexcept {
  if (is_kept(bytes)) {
    for (Spare& spare : spares_of(std::bit_ceil(bytes))) {
      void* empty = nullptr;
      if (spare.load(std::memory_order_relaxed) == nullptr &&
          spare.compare_exchange_strong(empty, memory, std::memory_order_release)) {
        return;
      }
    }
  }
  ::operator delete(memory);
}

}  // namespace mtc
