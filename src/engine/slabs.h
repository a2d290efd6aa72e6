#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <new>
#include <span>

#include "engine/spares.h"
#include "plan/limits.h"

namespace mtc {

// Gives room for objects that are made by the hundred and end one by one, on any thread. It comes
// from the heap a few dozen at a time. Beside each object lies a `Kept`, which outlives it and is
// found again by a later object in that place.
template <typename Object, typename Kept>
class Slabs {
 public:
  explicit Slabs(size_t expected) : cells_(std::clamp<size_t>(expected, 1, Slab::max_cells())) {}
  ~Slabs() {
    if (!unused_.empty()) {
      unused_.front().slab->release(unused_.size());
    }
  }
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;

  // `Made` is a subclass that adds no member, and whose operator delete calls release().
  template <typename Made, typename... Arguments>
  Made* make(Arguments&&... arguments) {
    static_assert(sizeof(Made) == sizeof(Object));
    if (unused_.empty()) {
      unused_ = Slab::take(cells_)->cells();
    }
    if (unused_.size() > kCellsAhead) {
      unused_[kCellsAhead].prefetch();
    }
    auto* made = ::new (unused_.front().object.data()) Made(std::forward<Arguments>(arguments)...);
    unused_ = unused_.subspan(1);
    return made;
  }

  static Kept& kept_beside(void* object) { return static_cast<Cell*>(object)->kept; }
  static void release(void* object) { static_cast<Cell*>(object)->slab->release(1); }

 private:
  static constexpr size_t kCellsAhead = 4;
  class Slab;

  struct Cell {
    alignas(Object) std::array<std::byte, sizeof(Object)> object;
    Slab* slab;
    Kept kept;

    explicit Cell(Slab* owner) : slab(owner) {}

    // Counting a reference waits for all earlier stores, so these should not miss.
    [[gnu::always_inline]] void prefetch() const {
      for (size_t offset = 0; offset < sizeof(Cell); offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const std::byte*>(this) + offset, 1);
      }
    }
  };

  // One allocation: this header, then cells. It is given up with the last of their objects.
  class Slab {
   public:
    // An object that is kept keeps its slab, so slabs stay small.
    static constexpr size_t max_cells() { return ((8 * kKiB) - sizeof(Slab)) / sizeof(Cell); }

    static Slab* take(size_t cells) {
      auto* slab = static_cast<Slab*>(cells == max_cells() ? take_spare(spares) : nullptr);
      if (slab == nullptr) {
        return new (::operator new(sizeof(Slab) + (cells * sizeof(Cell)))) Slab(cells);
      }
      for (const Cell& cell : slab->cells().first(kCellsAhead)) {
        cell.prefetch();
      }
      slab->held_.store(cells, std::memory_order_relaxed);
      return slab;
    }

    std::span<Cell> cells() { return {reinterpret_cast<Cell*>(this + 1), cells_}; }

    void release(size_t count) {
      if (held_.fetch_sub(count) != count || (cells_ == max_cells() && keep_spare(spares, this))) {
        return;
      }
      std::ranges::destroy(cells());
      ::operator delete(this);
    }

   private:
    static_assert(alignof(Cell) == alignof(size_t));

    explicit Slab(size_t count) : cells_(count), held_(count) {
      for (Cell& cell : cells()) {
        std::construct_at(&cell, this);
      }
    }

    // Full-sized slabs: 2 MiB for each kind of object.
    static inline std::array<Spare, 256> spares{};

    size_t cells_;
    std::atomic<size_t> held_;
  };

  size_t cells_;
  std::span<Cell> unused_;
};

}  // namespace mtc
