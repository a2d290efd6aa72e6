#include "python/treatments.h"

#include "python/gil.h"
#include "python/rows.h"

namespace mtc {

const Treatments::Way& Treatments::ask(PyTypeObject* type) {
  Way way;
  way.type = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(type));
  way.is_rows = way.type.is(py::type::handle_of<Rows>());
  if (!way.is_rows) {
    way.treatment = call(classify_, way.type, py::bool_(in_worker_));
    if (py::isinstance<Record>(way.treatment)) {
      way.described = way.treatment;
      way.record = &way.described.cast<const Record&>();
      way.treatment = way.record->opener;
    } else if (py::isinstance<Treatment>(way.treatment)) {
      way.is_numpy = way.treatment.cast<Treatment>() == Treatment::kNumpy;
      way.is_pad = way.treatment.cast<Treatment>() == Treatment::kPad;
    }
  }
  return ways_.emplace(type, std::move(way)).first->second;
}

}  // namespace mtc
