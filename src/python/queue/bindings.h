#pragma once

#include "python/base/hooks.h"

namespace mtc {

// Binds the queue, its totals, the reader's thread state and the copies of a source's state.
void bind_queue(py::module_& module);

}  // namespace mtc
