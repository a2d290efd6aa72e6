#pragma once

#include "python/base/hooks.h"

namespace mtc {

// Binds the preparing of JPEG files, the rendering of a program on the CPU, and a batch's
// Rendering.
void bind_images(py::module_& module);

}  // namespace mtc
