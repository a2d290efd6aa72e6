#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "device/cuda/scope.h"
#include "device/device.h"

namespace mtc::cuda {

// One device's spare events. Creating one costs as much as recording it.
class EventCache {
 public:
  explicit EventCache(unsigned flags) : flags_(flags) {}

  // The cache's device is current.
  cudaEvent_t take() {
    {
      const std::scoped_lock lock(mutex_);
      if (!spare_.empty()) {
        cudaEvent_t event = spare_.back();
        spare_.pop_back();
        return event;
      }
    }
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags_), "create an event");
    return event;
  }

  // A wait refers to the record that preceded it, so an event can be recorded again at once.
  void give_back(cudaEvent_t event) {
    const std::scoped_lock lock(mutex_);
    spare_.push_back(event);
  }

 private:
  unsigned flags_;
  std::mutex mutex_;
  std::vector<cudaEvent_t> spare_;
};

class CudaEvent final : public Event {
 public:
  CudaEvent(c10::DeviceIndex device, EventCache& cache)
      : device_(device), cache_(&cache), event_(cache.take()) {}
  ~CudaEvent() override { cache_->give_back(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  cudaEvent_t handle() const { return event_; }

  bool done() override {
    if (seen_done_.load(std::memory_order_acquire)) {
      return true;
    }
    const Scope scope(device_);
    if (!finished(cudaEventQuery(event_), "finish a copy")) {
      return false;
    }
    seen_done_.store(true, std::memory_order_release);
    return true;
  }

 private:
  c10::DeviceIndex device_;
  EventCache* cache_;
  cudaEvent_t event_;
  std::atomic<bool> seen_done_ = false;
};

class CudaStopwatch final : public Stopwatch {
 public:
  // The cache's events keep time, and its device is current.
  CudaStopwatch(c10::DeviceIndex device, EventCache& cache, cudaStream_t stream)
      : device_(device), stream_(stream), start_(device, cache), end_(device, cache) {
    check(cudaEventRecord(start_.handle(), stream_), "record an event");
  }

  void stop() override {
    const Scope scope(device_);
    check(cudaEventRecord(end_.handle(), stream_), "record an event");
  }

  std::optional<double> seconds() override {
    if (!end_.done()) {
      return std::nullopt;
    }
    const Scope scope(device_);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.handle(), end_.handle()), "read a time");
    return milliseconds / 1000.0;
  }

 private:
  c10::DeviceIndex device_;
  cudaStream_t stream_;
  CudaEvent start_;
  CudaEvent end_;
};

}  // namespace mtc::cuda
