#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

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

// Surrounds every CUDA call. The device comes first, so that no other one gets a context.
class Scope {
 public:
  explicit Scope(c10::DeviceIndex device) : device_(device) {}

 private:
  c10::cuda::CUDAGuard device_;
  RelaxedCapture capture_;
};

}  // namespace mtc::cuda
