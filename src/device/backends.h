#pragma once

#include "device/device.h"

namespace mtc {

Device& cpu_device();

// The CUDA runtime version that this build was compiled against, or 0 if it has no CUDA back end.
int cuda_build_version();

Device& cuda_device(c10::DeviceIndex index);

// The calling thread's current CUDA device if this process has already used it, else null.
Device* cuda_device_in_use();

// From now on, CUDA calls on this thread leave another thread's graph capture intact.
// Unless the device is a target, this does nothing before the process has used it.
void tolerate_graph_capture(int device, bool is_target);

inline Device& device_for(c10::Device id) {
  return id.is_cuda() ? cuda_device(id.index()) : cpu_device();
}

}  // namespace mtc
