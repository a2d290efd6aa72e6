#pragma once

#include <cstdint>

#include "device/backoff.h"
#include "device/device.h"

namespace mtc {

// Keeps the host from running far ahead of a step that never synchronises. A batch's memory is
// reused only once the GPU has run its step, so every batch of lead would hold one more.
class Pacer {
 public:
  Pacer() = default;
  // Leaks the marks in a forked child, which must not call CUDA.
  ~Pacer();
  Pacer(const Pacer&) = delete;
  Pacer& operator=(const Pacer&) = delete;

  // Before a delivery: waits for the step before the last, so the last keeps the GPU busy. Returns
  // how long that took. It can be repeated after an interrupt.
  Clock::duration hold_back(const DeviceStream& consumer);
  void count_delivery(int64_t bytes) { bytes_since_mark_ += bytes; }

  // Before a delivery: marks the end of the last step on the GPU. See Note [When to pull].
  void mark_step_end(const DeviceStream& consumer, bool wanted);
  const EventPtr& step_end() const { return step_end_; }

 private:
  int generation_ = 0;
  int64_t bytes_since_mark_ = 0;
  EventPtr mark_;
  EventPtr step_end_;
};

}  // namespace mtc
