#include "plan/recycled.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <span>

#include "plan/spares.h"

namespace mtc {
namespace {

constexpr size_t kSmallest = 1024;
constexpr size_t kSizes = 10;
constexpr size_t kLargest = kSmallest << (kSizes - 1);
constexpr size_t kMostOfOneSize = 32;

bool is_kept(size_t bytes) {
  return kKeepsSpares && bytes > kSmallest / 2 && bytes <= kLargest;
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
  void* memory = take_spare(spares_of(size));
  return memory != nullptr ? memory : ::operator new(size);
}

void recycle(void* memory, size_t bytes) noexcept {
  if (!is_kept(bytes) || !keep_spare(spares_of(std::bit_ceil(bytes)), memory)) {
    ::operator delete(memory);
  }
}

}  // namespace mtc
