#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <vector>

namespace mtc {

// Notices, by their version counters, a write to tensors that a copy is still reading. The GIL
// guards every member, and any thread may destroy a watch.
class WriteWatch {
 public:
  // Ignores a tensor that has no counter, or whose counter may count writes to other elements.
  void add(const at::TensorBase& tensor);
  // Returns the address of a tensor that has been written before close(), or null.
  const void* look();
  // Looks for the last time. The caller knows that the reading has ended.
  void close();

  // Has Python's main thread call close() before its next instruction. An operator counts its write
  // only as it returns, so looking at once would miss one that is under way. Needs no GIL.
  static void close_soon(std::shared_ptr<WriteWatch> watch) noexcept;

 private:
  struct Watched {
    c10::VariableVersion counter;
    uint32_t version;
    const void* data;
  };

  std::vector<Watched> watched_;
  const void* written_ = nullptr;
  bool is_closed_ = false;
};

}  // namespace mtc
