#pragma once

#include <ATen/core/TensorBase.h>
#include <Python.h>

// These functions wrap torch's Python binding, so that only one file compiles its slow headers.

namespace mtc {

PyTypeObject* tensor_type();

// Whether the object is exactly a Tensor or a Parameter, and of no subclass.
bool is_tensor_or_parameter(PyObject* object);

// `object` is a Tensor, or an instance of a subclass.
const at::TensorBase& tensor_of(PyObject* object);

// Returns a new reference, or null with an error set.
PyObject* wrap_tensor(at::TensorBase tensor);

bool is_dtype(PyObject* object);
c10::ScalarType dtype_of(PyObject* dtype);
// Returns a borrowed reference.
PyObject* object_of(c10::ScalarType dtype);
c10::Device device_of(PyObject* device);
c10::MemoryFormat memory_format_of(PyObject* format);

// Whether the bytes are the tensor's whole meaning: it is dense, on the CPU or a GPU, and has no
// lazy sign, names or tangent. It may still require a gradient.
bool has_plain_storage(const at::TensorBase& tensor);

// Whether the tensor lies in shared memory that another process has made, and so may write to.
bool is_in_foreign_shared_memory(const at::TensorBase& tensor);

}  // namespace mtc
