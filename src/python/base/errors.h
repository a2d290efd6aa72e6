#pragma once

#include <exception>

#include "python/base/hooks.h"

namespace mtc {

// Gives PyTorch's and the system's errors their Python types, and rethrows any other.
void translate_error(std::exception_ptr error);

// The exception object, with its traceback.
py::object exception_of(const py::error_already_set& error);
py::object exception_of(const std::exception_ptr& error);

// Makes `error` this thread's current Python exception.
void set_error(const py::object& error);
[[noreturn]] void raise(const py::object& error);
// Raises an error that was caught earlier, with the context and the traceback that it had.
[[noreturn]] void raise_again(py::object error);

// Raises an error that names the place in the batch, with `cause` as its cause.
[[noreturn]] void raise_at(const py::list& path, const std::exception_ptr& cause);

}  // namespace mtc
