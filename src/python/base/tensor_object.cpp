#include "python/base/tensor_object.h"

#include <libshm.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <unistd.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace mtc {

PyTypeObject* tensor_type() {
  return reinterpret_cast<PyTypeObject*>(THPVariableClass);
}

bool is_tensor_or_parameter(PyObject* object) {
  return THPVariable_CheckExact(object);
}

const at::TensorBase& tensor_of(PyObject* object) {
  return THPVariable_Unpack(object);
}

PyObject* wrap_tensor(at::TensorBase tensor) {
  return THPVariable_Wrap(std::move(tensor));
}

bool is_dtype(PyObject* object) {
  return THPDtype_Check(object);
}

PyObject* object_of(c10::ScalarType dtype) {
  return reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype));
}

c10::Device device_of(PyObject* device) {
  if (!THPDevice_Check(device)) {
    throw std::invalid_argument("expected a torch.device");
  }
  return reinterpret_cast<THPDevice*>(device)->device;
}

c10::ScalarType dtype_of(PyObject* dtype) {
  if (!is_dtype(dtype)) {
    throw std::invalid_argument("expected a torch.dtype");
  }
  return reinterpret_cast<THPDtype*>(dtype)->scalar_type;
}

c10::MemoryFormat memory_format_of(PyObject* format) {
  // torch does not export this type's object.
  if (std::string_view(Py_TYPE(format)->tp_name) != "torch.memory_format") {
    throw std::invalid_argument("memory_format must be a torch.memory_format");
  }
  return reinterpret_cast<THPMemoryFormat*>(format)->memory_format;
}

bool has_plain_storage(const at::TensorBase& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kHarmless({DispatchKey::AutogradFunctionality,
                                           DispatchKey::ADInplaceOrView, DispatchKey::AutocastCPU,
                                           DispatchKey::AutocastCUDA});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::DispatchKeySet keys = impl.key_set() - kHarmless;
  if (keys != c10::DispatchKeySet(DispatchKey::CPU) &&
      keys != c10::DispatchKeySet(DispatchKey::CUDA)) {
    return false;
  }
  return impl.autograd_meta() == nullptr || !impl._fw_grad(0, tensor).defined();
}

bool is_in_foreign_shared_memory(const at::TensorBase& tensor) {
  const at::DataPtr& data = tensor.storage().data_ptr();
  // There is one class for each of PyTorch's sharing strategies.
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  mapping = mapping != nullptr ? mapping : THManagedMapAllocator::fromDataPtr(data);
  // A segment is named after the process that made it.
  return mapping != nullptr && !std::string_view(mapping->filename())
                                    .starts_with("/torch_" + std::to_string(getpid()) + "_");
}

}  // namespace mtc
