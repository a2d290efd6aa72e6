// Stands in for the CUDA back end in a build without it.

#include <stdexcept>

#include "device/backends.h"

namespace mtc {

int cuda_build_version() {
  return 0;
}

Device& cuda_device(c10::DeviceIndex /*index*/) {
  throw std::runtime_error("this build of mtc_loader has no CUDA back end");
}

Device* cuda_device_in_use() {
  return nullptr;
}

void tolerate_graph_capture(int /*device*/, bool /*is_target*/) {}

}  // namespace mtc
