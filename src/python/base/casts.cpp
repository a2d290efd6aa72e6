#include "python/base/casts.h"

#include "python/base/gil.h"
#include "python/base/tensor_object.h"

namespace mtc {

Casts::Casts(py::handle option, py::object unmatched)
    : unmatched_(unmatched.is_none() ? py::object() : py::set(std::move(unmatched))) {
  if (option.is_none()) {
    return;
  }
  if (is_dtype(option.ptr())) {
    has_dtypes_ = true;
    for (size_t index = 0; index < by_dtype_.size(); ++index) {
      if (c10::isFloatingType(static_cast<c10::ScalarType>(index))) {
        by_dtype_.at(index) = dtype_of(option.ptr());
      }
    }
    return;
  }
  const py::dict by_name;
  for (const auto& [key, dtype] : py::dict(py::reinterpret_borrow<py::object>(option))) {
    if (is_dtype(key.ptr())) {
      has_dtypes_ = true;
      by_dtype_.at(static_cast<size_t>(dtype_of(key.ptr()))) = dtype_of(dtype.ptr());
    } else {
      by_name[key] = dtype;
      by_name_ = by_name;
    }
  }
}

NamedDtype Casts::under(PyObject* key, NamedDtype above) const {
  if (key == nullptr || !by_name_) {
    return above;
  }
  PyObject* dtype = PyDict_GetItemWithError(by_name_.ptr(), key);
  if (dtype == nullptr && PyErr_Occurred() != nullptr) {
    throw py::error_already_set();
  }
  if (dtype != nullptr && unmatched_ && PySet_Discard(unmatched_.ptr(), key) < 0) {
    throw py::error_already_set();
  }
  return dtype == nullptr ? above : dtype_of(dtype);
}

void Casts::warn_of_unmatched() const {
  if (unmatched_ && PySet_GET_SIZE(unmatched_.ptr()) > 0) {
    call(hooks().warn_of_unmatched, unmatched_);
  }
}

}  // namespace mtc
