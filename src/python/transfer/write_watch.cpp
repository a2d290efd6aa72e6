#include "python/transfer/write_watch.h"

#include <new>
#include <utility>

namespace mtc {

void WriteWatch::add(const at::TensorBase& tensor, bool is_staged) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  // Views of one storage share a counter.
  const bool counts = tensor.is_cpu() && counter.enabled() && tensor.numel() > 0 &&
                      tensor.is_non_overlapping_and_dense() &&
                      tensor.nbytes() == tensor.storage().nbytes();
  if (counts && !(is_staged && has_staged_)) {
    watched_.push_back({.counter = counter,
                        .version = counter.current_version(),
                        .data = tensor.const_data_ptr(),
                        .is_staged = is_staged});
  }
}

const void* WriteWatch::look(bool gpu_is_reading) {
  for (const Watched& each : watched_) {
    if (written_ == nullptr && (each.is_staged || gpu_is_reading) &&
        each.counter.current_version() != each.version) {
      written_ = each.data;
    }
  }
  return written_;
}

void WriteWatch::end_staging() {
  look(false);
  std::erase_if(watched_, [](const Watched& each) { return each.is_staged; });
  has_staged_ = true;
}

// Where this comes to nothing, the copy calls end_staging() itself when it is next asked.
void WriteWatch::end_staging_soon(std::shared_ptr<WriteWatch> watch) noexcept {
  using Owner = std::shared_ptr<WriteWatch>;
  const auto end_now = [](void* argument) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(argument));
    if ((*owner)->thread_ == PyThread_get_thread_ident()) {
      (*owner)->end_staging();
    }
    return 0;
  };
  auto* owner = new (std::nothrow) Owner(std::move(watch));
  if (owner != nullptr && Py_AddPendingCall(end_now, owner) != 0) {
    delete owner;
  }
}

}  // namespace mtc
