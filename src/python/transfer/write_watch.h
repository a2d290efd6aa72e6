#pragma once

#include <ATen/core/TensorBase.h>
#include <Python.h>

#include <memory>
#include <vector>

namespace mtc {

// Notices, by their version counters, a write to tensors that a copy is still reading. The GIL
// guards every member, and any thread may destroy a watch.
class WriteWatch {
 public:
  // Ignores a tensor that has no counter, or whose counter may count writes to other elements.
  void add(const at::TensorBase& tensor, bool is_staged);
  // Returns the address of a tensor that has been written too early, or null. The GPU reads a
  // tensor that is not staged, and the program may have waited for that by other means. So a write
  // to one counts only while `gpu_is_reading`.
  const void* look(bool gpu_is_reading);
  // Looks at the staged tensors for the last time. The caller knows that staging has ended.
  void end_staging();

  // Asks Python's main thread to call end_staging() between two instructions, if it has made the
  // watch. An operator counts its write only as it returns, so any other look could miss one that
  // is under way. Needs no GIL.
  static void end_staging_soon(std::shared_ptr<WriteWatch> watch) noexcept;

 private:
  struct Watched {
    c10::VariableVersion counter;
    uint32_t version;
    const void* data;
    bool is_staged;
  };

  unsigned long thread_ = PyThread_get_thread_ident();
  std::vector<Watched> watched_;
  const void* written_ = nullptr;
  bool has_staged_ = false;
};

}  // namespace mtc
