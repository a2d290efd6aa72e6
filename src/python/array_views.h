#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>

#include "plan/leaf.h"
#include "python/hooks.h"

namespace mtc {

// Views borrow the shape from their object.

// Of a tensor with plain storage. Throws if the storage is too small for the shape.
ArrayView view_of_tensor(const at::TensorBase& tensor);

// Empty for strings, objects, dates, records, and numbers that torch has no dtype for.
std::optional<ArrayView> view_of_numpy(py::handle array);

bool is_fortran_ordered(py::handle array);

}  // namespace mtc
