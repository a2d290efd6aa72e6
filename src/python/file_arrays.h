#pragma once

#include "python/walker.h"

namespace mtc {

// A list of row-major tensors, each with its own memory, from (file offset, dtype, shape) tuples.
Walk walk_file_arrays(const py::list& arrays);

// From (file offset, tensor) tuples: the file's bytes go into those row-major tensors, which no
// queued work may use. The result is the list itself.
Walk walk_file_places(const py::list& places, c10::Device device);

}  // namespace mtc
