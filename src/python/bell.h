#pragma once

#include <semaphore.h>

#include <chrono>
#include <ctime>

#include "device/backoff.h"

namespace mtc {

// Wakes one thread. It has no condition variable, which a forked child could not destroy while the
// parent's thread waits on it. A wait may end early, so the waiter checks its condition again.
class Bell {
 public:
  Bell() { sem_init(&rings_, 0, 0); }
  ~Bell() { sem_destroy(&rings_); }
  Bell(const Bell&) = delete;
  Bell& operator=(const Bell&) = delete;

  void ring() { sem_post(&rings_); }

  // Forgets the rings so far.
  void silence() {
    while (sem_trywait(&rings_) == 0) {
    }
  }

  void wait() { sem_wait(&rings_); }

  // Returns whether it has rung. The thread does not sleep.
  bool spin_for(Clock::duration span) {
    const Deadline deadline = Clock::now() + span;
    for (Backoff backoff; sem_trywait(&rings_) != 0;) {
      if (!backoff.pause(deadline)) {
        return false;
      }
    }
    return true;
  }

  void wait_for(Clock::duration span) {
    using std::chrono::duration_cast;
    const auto until = std::chrono::system_clock::now().time_since_epoch() + span;
    const auto seconds = duration_cast<std::chrono::seconds>(until);
    const timespec deadline{
        .tv_sec = seconds.count(),
        .tv_nsec = duration_cast<std::chrono::nanoseconds>(until - seconds).count()};
    sem_timedwait(&rings_, &deadline);
  }

 private:
  sem_t rings_{};
};

}  // namespace mtc
