#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "device/device.h"

namespace mtc::cuda {

// Drops the error that CUDA remembers for this thread, which PyTorch's next check would report.
inline void forget_error() {
  static_cast<void>(cudaGetLastError());
}

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    forget_error();
    throw std::runtime_error(std::string("CUDA failed to ") + doing + ": " +
                             cudaGetErrorString(status));
  }
}

// Whether a query found the work finished.
inline bool finished(cudaError_t status, const char* doing) {
  if (status == cudaErrorNotReady) {
    forget_error();
    return false;
  }
  check(status, doing);
  return true;
}

// In the default mode, an allocation or a query breaks a graph capture on any other thread.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Surrounds every CUDA call. One inside another for the same device does nothing.
class Scope final : public Device::Visit {
 public:
  explicit Scope(c10::DeviceIndex device) {
    if (device != outer_) {
      device_.emplace(device);  // This comes first, so that no other device gets a context.
      capture_.emplace();
      innermost = device;
    }
  }
  ~Scope() override { innermost = outer_; }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  static inline thread_local c10::DeviceIndex innermost = -1;

  c10::DeviceIndex outer_ = innermost;
  std::optional<c10::cuda::CUDAGuard> device_;
  std::optional<RelaxedCapture> capture_;
};

// Makes a stream of the current device the current one. CUDAStreamGuard asks the driver as well.
class StreamScope {
 public:
  explicit StreamScope(c10::Stream stream)
      : outer_(c10::cuda::getCurrentCUDAStream(stream.device_index())),
        swaps_(outer_.unwrap() != stream) {
    if (swaps_) {
      c10::cuda::setCurrentCUDAStream(c10::cuda::CUDAStream(stream));
    }
  }
  ~StreamScope() {
    if (swaps_) {
      c10::cuda::setCurrentCUDAStream(outer_);
    }
  }
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  c10::cuda::CUDAStream outer_;
  bool swaps_;
};

}  // namespace mtc::cuda
