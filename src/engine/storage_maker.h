#pragma once

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "engine/allocator_turns.h"
#include "engine/slabs.h"

namespace mtc {

// Makes ordinary storages, except that each takes a turn at the allocator when it ends.
class StorageMaker {
 public:
  using Turns = std::shared_ptr<AllocatorTurns>;

  // `turns` may be null.
  StorageMaker(Turns turns, size_t expected) : turns_(std::move(turns)), room_(expected) {}

  c10::Storage make(c10::DataPtr&& block, int64_t bytes, c10::Allocator* allocator) {
    return {c10::intrusive_ptr<c10::StorageImpl>::unsafe_steal_from_new(
        room_.make<Impl>(std::move(block), bytes, allocator, turns_))};
  }

 private:
  using Room = Slabs<c10::StorageImpl, Turns>;

  class Impl final : public c10::StorageImpl {
   public:
    Impl(c10::DataPtr&& block, int64_t bytes, c10::Allocator* allocator, const Turns& turns)
        : StorageImpl(use_byte_size_t(), bytes, std::move(block), allocator, allocator != nullptr) {
      if (Turns& kept = Room::kept_beside(this); kept != turns) {
        kept = turns;
      }
    }
    ~Impl() override {
      if (const Turns& turns = Room::kept_beside(this)) {
        turns->before_free();
      }
    }

    static void* operator new(size_t) = delete;
    static void operator delete(void* object) { Room::release(object); }
  };

  Turns turns_;
  Room room_;
};

}  // namespace mtc
