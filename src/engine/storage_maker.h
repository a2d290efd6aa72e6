#pragma once

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "engine/returned_blocks.h"
#include "engine/slabs.h"

namespace mtc {

// Makes ordinary storages, except that each offers its block to `returned` when it ends.
class StorageMaker {
 public:
  using Returned = std::shared_ptr<ReturnedBlocks>;

  // `returned` may be null.
  StorageMaker(Returned returned, size_t expected)
      : returned_(std::move(returned)), room_(expected) {}

  c10::Storage make(c10::DataPtr&& block, int64_t bytes, c10::Allocator* allocator) {
    return {c10::intrusive_ptr<c10::StorageImpl>::unsafe_steal_from_new(
        room_.make<Impl>(std::move(block), bytes, allocator, returned_))};
  }

 private:
  using Room = Slabs<c10::StorageImpl, Returned>;

  class Impl final : public c10::StorageImpl {
   public:
    Impl(c10::DataPtr&& block, int64_t bytes, c10::Allocator* allocator, const Returned& returned)
        : StorageImpl(use_byte_size_t(), bytes, std::move(block), allocator, allocator != nullptr) {
      if (Returned& kept = Room::kept_beside(this); kept != returned) {
        kept = returned;
      }
    }
    ~Impl() override {
      if (const Returned& returned = Room::kept_beside(this)) {
        returned->offer(_mutable_data_ptr_no_checks(), sym_nbytes().maybe_as_int().value_or(0));
      }
    }

    static void* operator new(size_t) = delete;
    static void operator delete(void* object) { Room::release(object); }
  };

  Returned returned_;
  Room room_;
};

}  // namespace mtc
