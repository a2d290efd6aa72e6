#include "python/queue/thread_state.h"

#include <ATen/ThreadLocalState.h>

#include "python/base/gil.h"

namespace mtc {

TorchThreadState::TorchThreadState() : state_(std::make_shared<at::ThreadLocalState>()) {}

void TorchThreadState::run(py::handle function) const {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the guard overwrites the original
  const at::RecordFunctionTLS own_callbacks = at::get_record_function_tls_();
  const auto own_debug_info = c10::ThreadLocalDebugInfo::current();
  const at::ThreadLocalStateGuard guard(*state_);
  // The profiler stays behind. It ends only on its own thread, so this one would go on recording
  // into a trace that is being read.
  at::set_record_function_tls_(own_callbacks);
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(own_debug_info);
  call(function);
}

}  // namespace mtc
