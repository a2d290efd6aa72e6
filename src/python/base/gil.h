#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <array>
#include <exception>
#include <utility>

#include "device/backoff.h"

namespace mtc {

// An exiting interpreter ends a daemon thread that wants the GIL by unwinding it. That would run
// our destructors without the GIL, so the thread stays here until the process is gone.
template <typename Work>
auto parking_at_exit(Work work) {
  try {
    return work();
  } catch (abi::__forced_unwind&) {
    while (true) {
      pause();
    }
  }
}

// The total time that this thread has spent in without_gil().
inline thread_local Clock::duration time_without_gil{};

template <typename Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  const Deadline began = Clock::now();
  PyThreadState* state = PyEval_SaveThread();
  try {
    std::forward<Work>(work)();
  } catch (...) {
    error = std::current_exception();
  }
  parking_at_exit([&] { PyEval_RestoreThread(state); });
  time_without_gil += Clock::now() - began;
  if (error) {
    std::rethrow_exception(error);
  }
}

// Drops a reference from a destructor. The object's own destructor may be Python code.
inline void let_go(pybind11::object& object) {
  parking_at_exit([dropped = object.release().ptr()] { Py_XDECREF(dropped); });
}

inline pybind11::object checked(PyObject* new_reference) {
  if (new_reference == nullptr) {
    throw pybind11::error_already_set();
  }
  return pybind11::reinterpret_steal<pybind11::object>(new_reference);
}

// Calls a Python function. Python code may release the GIL, so each call needs parking_at_exit().
template <typename... Handles>
pybind11::object call(pybind11::handle function, const Handles&... arguments) {
  const std::array<PyObject*, sizeof...(Handles)> list{arguments.ptr()...};
  return checked(parking_at_exit(
      [&] { return PyObject_Vectorcall(function.ptr(), list.data(), list.size(), nullptr); }));
}

}  // namespace mtc
