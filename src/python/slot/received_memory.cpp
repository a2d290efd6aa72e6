#include "python/slot/received_memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <cstring>

#include "device/device.h"
#include "engine/tensor_maker.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"

namespace mtc {

ReceivedMemory::ReceivedMemory(std::string_view bytes)
    : storage_(new_storage(std::ssize(bytes), c10::GetCPUAllocator())) {
  std::memcpy(bytes_of(storage_), bytes.data(), bytes.size());
}

py::object ReceivedMemory::view(py::handle dtype, int64_t offset, const std::vector<int64_t>& sizes,
                                const std::vector<int64_t>& strides) const {
  if (!is_dtype(dtype.ptr())) {
    throw py::type_error("expected a dtype");
  }
  const c10::ScalarType type = dtype_of(dtype.ptr());
  if (at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type), offset) >
      storage_.nbytes()) {
    throw py::value_error("a worker has sent a tensor that reaches past the end of its storage");
  }
  TensorMaker maker(c10::kCPU, c10::InferenceMode::is_enabled(), 1);
  return checked(wrap_tensor(maker.make(storage_, type, sizes, strides, offset)));
}

}  // namespace mtc
