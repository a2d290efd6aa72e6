#include "python/errors.h"

#include <c10/util/Exception.h>

#include <set>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

#include "python/gil.h"

namespace mtc {
namespace {

void set_error(const py::object& error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
}

// It counts them as the garbage collector would.
Py_ssize_t references_from_own_traceback(py::handle error) {
  const auto first = py::reinterpret_steal<py::object>(PyException_GetTraceback(error.ptr()));
  if (first.is_none()) {  // Before Python 3.12, a traceback that was cleared is None.
    return 0;
  }
  std::set<PyObject*> frames;
  for (auto* step = reinterpret_cast<PyTracebackObject*>(first.ptr()); step != nullptr;
       step = step->tb_next) {
#if PY_VERSION_HEX < 0x030B0000
    // Later versions do not visit the variables of a frame that can still run.
    if (_PyFrameHasCompleted(step->tb_frame) == 0) {
      continue;
    }
#endif
    frames.insert(reinterpret_cast<PyObject*>(step->tb_frame));
  }
  struct Search {
    PyObject* wanted;
    Py_ssize_t found;
  } search{.wanted = error.ptr(), .found = 0};
  const visitproc visit = [](PyObject* held, void* argument) {
    auto& state = *static_cast<Search*>(argument);
    state.found += held == state.wanted ? 1 : 0;
    return 0;
  };
  for (PyObject* frame : frames) {
    Py_TYPE(frame)->tp_traverse(frame, visit, &search);
  }
  return search.found;
}

}  // namespace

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

void discard(py::object error) {
  std::vector<py::object> chain;
  chain.push_back(std::move(error));
  while (!chain.empty()) {
    py::object link = std::move(chain.back());
    chain.pop_back();
    if (link && PyExceptionInstance_Check(link.ptr()) &&
        Py_REFCNT(link.ptr()) == 1 + references_from_own_traceback(link)) {
      chain.push_back(py::reinterpret_steal<py::object>(PyException_GetCause(link.ptr())));
      chain.push_back(py::reinterpret_steal<py::object>(PyException_GetContext(link.ptr())));
      parking_at_exit([&] { PyException_SetTraceback(link.ptr(), Py_None); });
    }
    // Both steps can run the destructors of the source's variables.
    parking_at_exit([&] { Py_XDECREF(link.release().ptr()); });
  }
}

void raise(const py::object& error) {
  set_error(error);
  throw py::error_already_set();
}

void raise_at(const py::list& path, const std::exception_ptr& cause) {
  raise(call(hooks().blame, path, exception_of(cause)));
}

}  // namespace mtc
