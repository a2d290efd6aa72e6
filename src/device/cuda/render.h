#pragma once

#include <cuda_runtime_api.h>

#include "images/launch.h"

namespace mtc::cuda {

cudaError_t launch_render(const images::Launch& launch, cudaStream_t stream);

}  // namespace mtc::cuda
