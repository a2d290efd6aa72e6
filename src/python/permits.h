#pragma once

#include <semaphore.h>

#include <atomic>

#include "device/backoff.h"

namespace mtc {

// A semaphore whose waiter can be held back without taking the GIL in between. It has no condition
// variable, which a forked child could not destroy while the parent's thread waits on it.
class Permits {
 public:
  Permits();
  ~Permits();
  Permits(const Permits&) = delete;
  Permits& operator=(const Permits&) = delete;

  void give(double delay_seconds);
  // Waits for a permit, and for the delay of the latest one.
  void take();

 private:
  sem_t count_{};
  std::atomic<Deadline> not_before_ = Deadline();
};

}  // namespace mtc
