#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>

#include "plan/leaf.h"
#include "python/base/hooks.h"

namespace mtc {

// A view borrows its sizes and strides from the object, so it must not outlive that object.

// The tensor must have plain storage. Throws if the storage is too small for the shape.
ArrayView view_of_tensor(const at::TensorBase& tensor);

// The result is empty for arrays of strings, objects, dates, records, and numbers that torch has no
// dtype for.
std::optional<ArrayView> view_of_numpy(py::handle array);

bool is_fortran_ordered(py::handle array);

}  // namespace mtc
