#include "python/base/errors.h"

#include <c10/util/Exception.h>

#include <stdexcept>
#include <system_error>

#include "python/base/gil.h"

namespace mtc {

void set_error(const py::object& error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
}

void translate_error(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    set_error(exception_of(error));
  } catch (const std::system_error&) {
    set_error(exception_of(error));
  }
}

py::object exception_of(const py::error_already_set& error) {
  if (error.trace()) {
    PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  }
  return error.value();
}

py::object exception_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& python) {
    return exception_of(python);
  } catch (const c10::OutOfMemoryError& memory) {
    return py::module_::import("torch").attr("OutOfMemoryError")(memory.what_without_backtrace());
  } catch (const c10::Error& torch) {
    return py::handle(PyExc_RuntimeError)(torch.what_without_backtrace());
  } catch (const std::system_error& system) {
    return py::handle(PyExc_OSError)(system.code().value(), system.what());
  } catch (const std::bad_alloc&) {
    return py::handle(PyExc_MemoryError)("out of host memory");
  } catch (const std::logic_error& refusal) {
    return py::handle(PyExc_ValueError)(refusal.what());
  } catch (const std::exception& other) {
    return py::handle(PyExc_RuntimeError)(other.what());
  }
}

void raise(const py::object& error) {
  set_error(error);
  throw py::error_already_set();
}

void raise_again(py::object error) {
  PyObject* type = py::type::of(error).release().ptr();
  PyObject* traceback = PyException_GetTraceback(error.ptr());
  PyErr_Restore(type, error.release().ptr(), traceback);
  throw py::error_already_set();
}

void raise_at(const py::list& path, const std::exception_ptr& cause) {
  raise(call(hooks().blame, path, exception_of(cause)));
}

}  // namespace mtc
