#pragma once

#include "python/base/hooks.h"

namespace mtc {

// What the Python package reads ahead with: the mailbox, thread state and state copies.
void bind_queue(py::module_& module);

}  // namespace mtc
