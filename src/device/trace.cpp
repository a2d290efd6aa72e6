#include "device/trace.h"

#include <ATen/record_function.h>

#ifdef MTC_WITH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace mtc {

TraceRange::TraceRange(const char* name) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
    record_->before(name);
  }
#ifdef MTC_WITH_NVTX
  nvtxRangePushA(name);
#endif
}

TraceRange::~TraceRange() {
#ifdef MTC_WITH_NVTX
  nvtxRangePop();
#endif
}

}  // namespace mtc
