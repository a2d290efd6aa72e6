#pragma once

#include <c10/core/Storage.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "python/base/hooks.h"

namespace mtc {

// The storage of small tensors that a worker has pickled by value. PyTorch's operators would take
// several times as long to make them, and each would let go of the GIL.
class ReceivedMemory {
 public:
  explicit ReceivedMemory(std::string_view bytes);

  // Makes a CPU tensor over the storage. The offset and the strides count elements.
  py::object view(py::handle dtype, int64_t offset, const std::vector<int64_t>& sizes,
                  const std::vector<int64_t>& strides) const;

 private:
  c10::Storage storage_;
};

}  // namespace mtc
