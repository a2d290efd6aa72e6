#pragma once

#include <unordered_map>

#include "python/base/hooks.h"
#include "python/walk/record.h"

namespace mtc {

// What one walk does with each type that it does not know itself. Python is asked once a walk for
// each type, so that one which is registered later is never missed.
class Treatments {
 public:
  struct Entry {
    // This reference keeps the type's address from being reused.
    py::object type;
    // A Treatment, or a function that opens an instance.
    py::object treatment;
    // The description that `record` points into.
    py::object described;
    const Record* record = nullptr;
    bool is_numpy = false;
    bool is_rows = false;
    bool is_pad = false;
    bool is_images = false;
  };

  Treatments(py::handle classify, bool in_worker) : classify_(classify), in_worker_(in_worker) {}

  // The returned reference is valid for as long as this object.
  const Entry& of(PyTypeObject* type) {
    if (type != last_type_) {
      const auto known = entries_.find(type);
      last_ = known != entries_.end() ? &known->second : &ask(type);
      last_type_ = type;
    }
    return *last_;
  }

 private:
  const Entry& ask(PyTypeObject* type);

  py::handle classify_;
  bool in_worker_;
  std::unordered_map<PyTypeObject*, Entry> entries_;
  PyTypeObject* last_type_ = nullptr;
  const Entry* last_ = nullptr;
};

}  // namespace mtc
