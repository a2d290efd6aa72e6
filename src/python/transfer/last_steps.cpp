#include "python/transfer/last_steps.h"

#include "device/backends.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"
#include "python/transfer/out.h"

namespace mtc {
namespace {

py::object call_transform(py::handle function, const py::object& batch) {
  try {
    return call(function, batch);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_StopIteration)) {
      throw;
    }
    // The loop would take that error for the end of the source.
    py::raise_from(error, PyExc_RuntimeError, "the transform raised StopIteration");
    throw py::error_already_set();
  }
}

}  // namespace

py::object apply_last_steps(py::handle transform, py::handle out, const py::object& device,
                            const py::frozenset& exclude, py::object batch) {
  if (!transform.is_none()) {
    batch = call_transform(transform, batch);
  }
  if (out.is_none()) {
    return batch;
  }
  return write_out(batch, out, device, exclude,
                   current_stream_of(device_for(device_of(device.ptr()))));
}

}  // namespace mtc
