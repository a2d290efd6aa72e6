#pragma once

#include "python/base/hooks.h"

namespace mtc {

// Applies `transform` and then `out` to a batch that is on the device, in the current stream.
// Either may be None. Without a transform, an interrupted call can be repeated.
py::object apply_last_steps(py::handle transform, py::handle out, const py::object& device,
                            const py::frozenset& exclude, py::object batch);

}  // namespace mtc
