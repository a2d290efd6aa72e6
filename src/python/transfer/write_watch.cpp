#include "python/transfer/write_watch.h"

#include <Python.h>

#include <new>
#include <utility>

namespace mtc {

void WriteWatch::add(const at::TensorBase& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  // Views of one storage share a counter.
  if (!is_closed_ && tensor.is_cpu() && counter.enabled() && tensor.numel() > 0 &&
      tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes()) {
    watched_.push_back({.counter = counter,
                        .version = counter.current_version(),
                        .data = tensor.const_data_ptr()});
  }
}

const void* WriteWatch::look() {
  for (const Watched& each : watched_) {
    if (written_ == nullptr && each.counter.current_version() != each.version) {
      written_ = each.data;
    }
  }
  return written_;
}

void WriteWatch::close() {
  look();
  watched_.clear();
  is_closed_ = true;
}

// Where Python takes no more calls, the copy closes the watch itself when it is next asked.
void WriteWatch::close_soon(std::shared_ptr<WriteWatch> watch) noexcept {
  using Owner = std::shared_ptr<WriteWatch>;
  const auto close_now = [](void* argument) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(argument));
    (*owner)->close();
    return 0;
  };
  auto* owner = new (std::nothrow) Owner(std::move(watch));
  if (owner != nullptr && Py_AddPendingCall(close_now, owner) != 0) {
    delete owner;
  }
}

}  // namespace mtc
