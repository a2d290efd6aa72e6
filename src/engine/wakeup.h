#pragma once

#include <semaphore.h>

#include <chrono>
#include <ctime>

#include "device/backoff.h"

namespace mtc {

// Wakes one thread. It has no condition variable, which a forked child could not destroy while the
// parent's thread waits on it. A wait may end early, so the waiter checks its condition again.
class Wakeup {
 public:
  Wakeup() { sem_init(&notifications_, 0, 0); }
  ~Wakeup() { sem_destroy(&notifications_); }
  Wakeup(const Wakeup&) = delete;
  Wakeup& operator=(const Wakeup&) = delete;

  void notify() { sem_post(&notifications_); }

  // One wait answers all notifications so far.
  void wait() {
    sem_wait(&notifications_);
    drain();
  }

  void wait_for(Clock::duration span) {
    using std::chrono::duration_cast;
    const auto until = std::chrono::system_clock::now().time_since_epoch() + span;
    const auto seconds = duration_cast<std::chrono::seconds>(until);
    const timespec deadline{
        .tv_sec = seconds.count(),
        .tv_nsec = duration_cast<std::chrono::nanoseconds>(until - seconds).count()};
    sem_timedwait(&notifications_, &deadline);
    drain();
  }

 private:
  void drain() {
    while (sem_trywait(&notifications_) == 0) {
    }
  }

  sem_t notifications_{};
};

}  // namespace mtc
