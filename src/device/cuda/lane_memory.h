#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>

#include <memory>

#include "device/cuda/scope.h"

namespace mtc::cuda {

// Memory in a stream's order from CUDA itself, for where PyTorch's back end is cudaMallocAsync.
// That has one capture flag for the process, and would take what our threads allocate and free
// during any capture for a part of the graph.
class LaneMemory {
 public:
  // The device is current.
  static c10::DataPtr allocate(int64_t bytes, c10::DeviceIndex device, cudaStream_t stream) {
    auto owner = std::unique_ptr<LaneMemory>(new LaneMemory(device, stream));
    const cudaError_t status = cudaMallocAsync(&owner->data_, bytes, stream);
    if (status == cudaErrorMemoryAllocation) {
      forget_error();
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA has no memory for ", bytes, " bytes");
    }
    check(status, "allocate memory");
    void* data = owner->data_;
    return {data, owner.release(), &destroy, {c10::kCUDA, device}};
  }

  static bool owns(const c10::DataPtr& data) { return data.get_deleter() == &destroy; }

 private:
  LaneMemory(c10::DeviceIndex device, cudaStream_t stream) : device_(device), stream_(stream) {}

  static void destroy(void* context) {
    const std::unique_ptr<LaneMemory> owner(static_cast<LaneMemory*>(context));
    try {
      const Scope scope(owner->device_);
      check(cudaFreeAsync(owner->data_, owner->stream_), "free memory");
    } catch (const std::exception&) {
      forget_error();  // The context is gone, and the memory with it.
    }
  }

  c10::DeviceIndex device_;
  cudaStream_t stream_;
  void* data_ = nullptr;
};

}  // namespace mtc::cuda
