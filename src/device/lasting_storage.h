#pragma once

#include <c10/core/Storage.h>

#include <utility>

namespace mtc {

// Host memory that several outputs share. `share_memory_()` on one of them moves the storage to
// other memory, while a NumPy array over a sibling still points to the first. So that is freed only
// with the storage itself, which every such array keeps alive.
class LastingStorage final : public c10::StorageImpl {
 public:
  // Takes the memory of a storage that nothing else refers to.
  static c10::Storage from(const c10::Storage& fresh) {
    return {c10::make_intrusive<LastingStorage>(*fresh.unsafeGetStorageImpl())};
  }

  explicit LastingStorage(c10::StorageImpl& fresh)
      : StorageImpl(use_byte_size_t(), fresh.sym_nbytes(), borrow(fresh.data_ptr()),
                    fresh.allocator(), fresh.resizable()),
        memory_(std::move(fresh.mutable_data_ptr())) {}

  void release_resources() override {
    StorageImpl::release_resources();
    memory_.clear();
  }

 private:
  // The pinned allocator knows its blocks by their context. A context that is the data itself would
  // tell PyTorch that it may take the memory over.
  static c10::DataPtr borrow(const c10::DataPtr& memory) {
    void* context = memory.get_context() == memory.get() ? nullptr : memory.get_context();
    return {memory.get(), context, c10::detail::deleteNothing, memory.device()};
  }

  c10::DataPtr memory_;
};

}  // namespace mtc
