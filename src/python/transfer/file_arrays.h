#pragma once

#include "python/walk/walk.h"

namespace mtc {

// Plans a list of new row-major tensors, each with its own memory. `arrays` holds tuples of a file
// offset, a dtype and a shape.
Walk walk_file_arrays(const py::list& arrays);

// Plans to read a file into existing row-major tensors, which no queued work may use. `places`
// holds tuples of a file offset and a tensor, and is also the copy's result.
Walk walk_file_places(const py::list& places, c10::Device device);

}  // namespace mtc
