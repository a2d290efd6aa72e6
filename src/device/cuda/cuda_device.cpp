#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "device/backends.h"
#include "device/cuda/addresses.h"
#include "device/cuda/copy_ranges.h"
#include "device/cuda/event.h"
#include "device/cuda/lane_memory.h"
#include "device/cuda/place.h"
#include "device/cuda/pool_watch.h"
#include "device/cuda/render.h"
#include "device/cuda/scope.h"
#include "device/cuda/staging_memory.h"
#include "plan/limits.h"

namespace mtc {
namespace cuda {
namespace {

cudaStream_t handle_of(c10::Stream stream) {
  return c10::cuda::CUDAStream(stream).stream();
}

// PyTorch hands its pooled streams to many users in turn, so one of those could carry compute.
c10::Stream new_stream(c10::DeviceIndex device) {
  const Scope scope(device);
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return c10::cuda::getStreamFromExternal(stream, device);
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(c10::DeviceIndex index)
      : index_(index),
        lanes_{new_stream(index), new_stream(index)},
        kernels_read_staging_(can_read_staging_memory(index)) {}

  c10::Device id() const override { return {c10::kCUDA, index_}; }
  bool is_host() const override { return false; }

  std::unique_ptr<Visit> visit() override { return std::make_unique<Scope>(index_); }

  c10::Stream stream(Lane lane) override { return lanes_.at(static_cast<size_t>(lane)); }

  c10::Stream current_stream() override { return c10::cuda::getCurrentCUDAStream(index_); }

  bool is_capturing(c10::Stream stream) override {
    const Scope scope(index_);
    return capturing(stream);
  }

  bool is_idle(c10::Stream stream) override {
    const Scope scope(index_);
    // A query would invalidate a capture. Captured work does not run, so it produces nothing.
    return capturing(stream) || finished(cudaStreamQuery(handle_of(stream)), "query a stream");
  }

  EventPtr record(c10::Stream stream) override {
    const Scope scope(index_);
    if (!is_lane(stream) && capturing(stream)) {
      throw std::runtime_error("a copy cannot be ordered with a stream that is being captured");
    }
    auto event = std::make_shared<CudaEvent>(index_, events_);
    check(cudaEventRecord(event->handle(), handle_of(stream)), "record an event");
    return event;
  }

  void wait(c10::Stream stream, Event& event) override {
    const Scope scope(index_);
    check(cudaStreamWaitEvent(handle_of(stream), dynamic_cast<CudaEvent&>(event).handle()),
          "make a stream wait");
  }

  StopwatchPtr start_stopwatch(c10::Stream stream) override {
    const Scope scope(index_);
    return capturing(stream)
               ? nullptr
               : std::make_unique<CudaStopwatch>(index_, timed_events_, handle_of(stream));
  }

  void drain(c10::Stream stream) noexcept override {
    try {
      const Scope scope(index_);
      check(cudaStreamSynchronize(handle_of(stream)), "wait for a stream");
    } catch (const std::exception&) {
      forget_error();  // The device has failed, and runs none of the stream's work.
    }
  }

  c10::Storage allocate(int64_t bytes, c10::Stream stream) override {
    const Scope scope(index_);
    const StreamScope pool_of(stream);
    const int64_t rounded = round_up(bytes, kGranuleBytes);
    auto* allocator = c10::cuda::CUDACachingAllocator::get();
    const bool bypass = bytes > 0 && is_lane(stream) && allocator->name() == "cudaMallocAsync";
    c10::DataPtr data = bypass ? LaneMemory::allocate(rounded, index_, handle_of(stream))
                               : allocator->allocate(rounded);
    // PyTorch passes on whatever a pluggable allocator returns.
    TORCH_CHECK_WITH(OutOfMemoryError, data.get() != nullptr || bytes == 0,
                     "the GPU has no memory for ", bytes, " bytes");
    return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data), allocator,
            true};
  }

  void use_on(const c10::Storage& storage, c10::Stream stream) override {
    if (!LaneMemory::owns(storage.data_ptr())) {
      c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(),
                                                    c10::cuda::CUDAStream(stream));
    }
  }

  // A pluggable allocator may ignore recordStream. Inside use_mem_pool, PyTorch's own holds every
  // such block back until the scope ends, and then forgets the stream.
  bool tracks_use() override {
    return c10::cuda::CUDACachingAllocator::name() == "native" && !users_pool_may_be_active(index_);
  }

  void copy(std::byte* into, const std::byte* from, int64_t bytes, c10::Stream stream) override {
    const Scope scope(index_);
    check(cudaMemcpyAsync(into, from, bytes, cudaMemcpyDefault, handle_of(stream)), "start a copy");
  }

  int64_t copy_reach(const std::byte* into) override { return bytes_left_in_allocation(into); }

  void copy_ranges(std::span<const Range> ranges, c10::Stream stream) override {
    const Scope scope(index_);
    check(launch_copy_ranges(ranges.data(), ranges.size(), handle_of(stream)),
          "start the copy kernel");
  }

  void place(const Placements& placements, c10::Stream stream) override {
    const Scope scope(index_);
    check(launch_place(placements, handle_of(stream)), "start the placing kernel");
  }

  void render(const images::Launch& launch, c10::Stream stream) override {
    const Scope scope(index_);
    check(launch_render(launch, handle_of(stream)), "start an image kernel");
  }

  c10::DataPtr allocate_staging(int64_t bytes) override {
    const Scope scope(index_);
    return allocate_staging_memory(bytes);
  }

  bool kernels_read_staging() const override { return kernels_read_staging_; }

  c10::Storage allocate_pinned_result(int64_t bytes) override {
    const Scope scope(index_);
    return new_storage(bytes, at::detail::getCUDAHooks().getPinnedMemoryAllocator());
  }

  bool is_pinned(const std::byte* data) override {
    const Scope scope(index_);
    if (is_surely_pageable(data)) {
      return false;
    }
    cudaPointerAttributes attributes{};
    if (cudaPointerGetAttributes(&attributes, data) != cudaSuccess) {
      forget_error();
      return false;
    }
    return attributes.type == cudaMemoryTypeHost;
  }

  void pin(std::byte* data, int64_t bytes) override {
    const Scope scope(index_);
    check(cudaHostRegister(data, bytes, cudaHostRegisterPortable), "page-lock memory");
  }

  void unpin(std::byte* data) noexcept override {
    try {
      const Scope scope(index_);
      check(cudaHostUnregister(data), "unlock memory");
    } catch (const std::exception&) {
      forget_error();  // The context is gone, and the lock with it.
    }
  }

 private:
  bool is_lane(c10::Stream stream) const { return std::ranges::count(lanes_, stream) > 0; }

  static bool capturing(c10::Stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(handle_of(stream), &status), "query a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  c10::DeviceIndex index_;
  std::array<c10::Stream, 2> lanes_;
  bool kernels_read_staging_;
  EventCache events_{cudaEventDisableTiming};
  EventCache timed_events_{cudaEventDefault};
};

}  // namespace
}  // namespace cuda

int cuda_build_version() {
  return CUDART_VERSION;
}

Device& cuda_device(c10::DeviceIndex index) {
  static std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices{};
  static std::mutex creation;
  std::atomic<Device*>& device = devices.at(index);
  if (device.load() == nullptr) {
    const std::scoped_lock lock(creation);
    if (device.load() == nullptr) {
      device.store(new cuda::CudaDevice(index));
    }
  }
  return *device.load();
}

Device* cuda_device_in_use() {
  const c10::DeviceIndex index = c10::cuda::current_device();
  return c10::cuda::hasPrimaryContext(index) ? &cuda_device(index) : nullptr;
}

void tolerate_graph_capture(int device, bool is_target) {
  const auto index = static_cast<c10::DeviceIndex>(device);
  if (!is_target && !c10::cuda::hasPrimaryContext(index)) {
    return;
  }
  const c10::cuda::CUDAGuard guard(index);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "set the capture mode");
}

}  // namespace mtc
