#pragma once

#include "device/device.h"
#include "python/base/hooks.h"

namespace mtc {

// Writes each tensor of the batch into the one at the same place of `out`, in the stream's order,
// and returns the batch with the tensors of `out` in place of its own. After an error that names a
// place, nothing has been written. The call can be repeated after an interrupt.
py::object write_out(py::handle batch, py::handle out, const py::object& device,
                     const py::frozenset& exclude, const DeviceStream& stream);

}  // namespace mtc
