#pragma once

#include <cstdint>

#include "device/backoff.h"
#include "device/device.h"

namespace mtc {

// Keeps the host from running far ahead of a step that never synchronises. A batch's memory is
// reused only after the GPU has run its step, so each step of lead would keep one more batch.
class HostLeadLimiter {
 public:
  HostLeadLimiter() = default;
  // Leaks its event in a forked child, which must not call CUDA.
  ~HostLeadLimiter();
  HostLeadLimiter(const HostLeadLimiter&) = delete;
  HostLeadLimiter& operator=(const HostLeadLimiter&) = delete;

  // The queue calls this before a delivery. It waits for the step before the last, so that the last
  // step keeps the GPU busy, and returns the length of that wait. The call can be repeated after an
  // interrupt.
  Clock::duration hold_back(const DeviceStream& consumer);
  void count_delivery(int64_t bytes) { bytes_since_mark_ += bytes; }

 private:
  int generation_ = 0;
  int64_t bytes_since_mark_ = 0;
  EventPtr mark_;
};

}  // namespace mtc
