#pragma once

#include "python/walker.h"

namespace mtc {

// A list of row-major tensors, each with its own memory, from (file offset, dtype, shape) tuples.
Walk walk_file_arrays(const py::list& arrays);

}  // namespace mtc
