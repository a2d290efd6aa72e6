#include "python/walk/treatments.h"

#include "python/base/gil.h"
#include "python/walk/rows.h"

namespace mtc {

const Treatments::Entry& Treatments::ask(PyTypeObject* type) {
  Entry entry;
  entry.type = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(type));
  entry.is_rows = entry.type.is(py::type::handle_of<Rows>());
  if (!entry.is_rows) {
    entry.treatment = call(classify_, entry.type, py::bool_(in_worker_));
    if (py::isinstance<Record>(entry.treatment)) {
      entry.described = entry.treatment;
      entry.record = &entry.described.cast<const Record&>();
      entry.treatment = entry.record->opener;
    } else if (py::isinstance<Treatment>(entry.treatment)) {
      entry.is_numpy = entry.treatment.cast<Treatment>() == Treatment::kNumpy;
      entry.is_pad = entry.treatment.cast<Treatment>() == Treatment::kPad;
      entry.is_images = entry.treatment.cast<Treatment>() == Treatment::kImages;
    }
  }
  return entries_.emplace(type, std::move(entry)).first->second;
}

}  // namespace mtc
