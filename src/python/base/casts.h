#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "python/base/hooks.h"

namespace mtc {

// The dtype that the nearest name above a leaf asks for.
using NamedDtype = std::optional<c10::ScalarType>;

// The rules of the `dtype` option, which say what each leaf is cast to.
class Casts {
 public:
  Casts() = default;
  // `option` is None, one dtype for the floating-point leaves, or pairs that map a dtype or a name
  // to a dtype.
  // `unmatched` is None, or a set of names. under() removes each one that it matches.
  Casts(py::handle option, py::object unmatched);

  bool has_dtypes() const { return has_dtypes_; }
  bool has_names() const { return static_cast<bool>(by_name_); }
  // The dtype that applies below `key`, where `above` applies to its container. `key` may be null.
  NamedDtype under(PyObject* key, NamedDtype above) const;

  // Has Python warn of the names that no walk has matched so far, once.
  void warn_of_unmatched() const;

  c10::ScalarType of(c10::ScalarType dtype, NamedDtype named) const {
    return named.value_or(by_dtype_[static_cast<size_t>(dtype)].value_or(dtype));
  }

 private:
  std::array<NamedDtype, c10::NumScalarTypes> by_dtype_;
  bool has_dtypes_ = false;
  py::object by_name_;
  py::object unmatched_;
};

}  // namespace mtc
