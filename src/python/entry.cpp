#include "python/entry.h"

#include <utility>

#include "python/errors.h"
#include "python/gil.h"

namespace mtc {

void Entry::read_from(py::handle iterator) {
  if (PyIter_Check(iterator.ptr()) == 0) {
    throw py::type_error("expected an iterator");
  }
  const Deadline began = Clock::now();
  PyObject* item = parking_at_exit([&] { return PyIter_Next(iterator.ptr()); });
  source_seconds += seconds_between(began, Clock::now());
  if (item != nullptr) {
    batch = py::reinterpret_steal<py::object>(item);
  } else if (PyErr_Occurred() == nullptr) {
    ended = true;
  } else if (PyErr_ExceptionMatches(PyExc_Exception) != 0) {
    error = exception_of(py::error_already_set());
  } else {
    throw py::error_already_set();
  }
  read = true;
}

void Entry::start_copy(const std::function<CopyPtr()>& start, bool takes_early) {
  const Deadline began = Clock::now();
  try {
    CopyPtr started = start();
    early = takes_early ? started->take_early() : nullptr;
    if (!early) {
      copy = py::cast(std::move(started));
    }
  } catch (const py::error_already_set& failure) {
    if (!failure.matches(PyExc_Exception)) {
      throw;
    }
    error = exception_of(failure);
  } catch (const std::exception&) {
    error = exception_of(std::current_exception());
  }
  start_seconds += seconds_between(began, Clock::now());
}

void Entry::drop_error() {
  discard(std::exchange(error, py::none()));
}

}  // namespace mtc
