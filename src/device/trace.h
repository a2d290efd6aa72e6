#pragma once

#include <memory>

namespace at {
struct RecordFunction;
}  // namespace at

namespace mtc {

// Names a stage in torch.profiler and as an NVTX range. With neither attached it does nothing.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  ~TraceRange();
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace mtc
