#pragma once

#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace mtc {

// How the walk treats an object that is not a plain tensor, list, tuple or dict.
enum class Treatment : uint8_t { kUntouched, kNumpy, kOwnTo, kPad, kImages };

// The rare and the library-specific cases, which the Python package supplies. `_C.pyi` has their
// signatures.
struct Hooks {
  py::object classify;
  py::object move;
  py::object use_on_current_stream;
  py::object blame;
  py::object field;
  py::object pin;
  py::object late_cast;
  py::object padded_class;
  py::object new_pad;
  py::object plan_padding;
  py::object pad_plainly;
  py::object open_deferred_pad;
  py::object new_blobs;
  py::object describe_images;
  py::object find_overlap;
  py::object warn_of_unmatched;
  py::object local_ranks;
};

// The hooks are never destroyed, because that would happen after the interpreter has ended.
inline Hooks& hooks() {
  static auto* const instance = new Hooks;
  return *instance;
}

}  // namespace mtc
