#pragma once

#include <cuda_runtime_api.h>

#include "device/placement.h"

namespace mtc::cuda {

// Takes one launch for as many placements as its argument can describe.
cudaError_t launch_place(const Placements& placements, cudaStream_t stream);

}  // namespace mtc::cuda
