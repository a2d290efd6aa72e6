#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "device/range.h"

namespace mtc::cuda {

cudaError_t launch_copy_ranges(const Range* ranges, size_t count, cudaStream_t stream);

}  // namespace mtc::cuda
