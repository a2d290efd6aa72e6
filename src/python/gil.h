#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

#include <exception>
#include <utility>

namespace mtc {

inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (abi::__forced_unwind&) {
    // An exiting interpreter ends a daemon thread by unwinding it. That would run our destructors
    // without the GIL, so the thread stays here until the process is gone.
    while (true) {
      pause();
    }
  }
}

template <typename Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    std::forward<Work>(work)();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil(state);
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace mtc
