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
  Wakeup() { sem_init(&rings_, 0, 0); }
  ~Wakeup() { sem_destroy(&rings_); }
  Wakeup(const Wakeup&) = delete;
  Wakeup& operator=(const Wakeup&) = delete;

  void ring() { sem_post(&rings_); }

  // One wait answers all rings so far.
  void wait() {
    sem_wait(&rings_);
    silence();
  }

  void wait_for(Clock::duration span) {
    using std::chrono::duration_cast;
    const auto until = std::chrono::system_clock::now().time_since_epoch() + span;
    const auto seconds = duration_cast<std::chrono::seconds>(until);
    const timespec deadline{
        .tv_sec = seconds.count(),
        .tv_nsec = duration_cast<std::chrono::nanoseconds>(until - seconds).count()};
    sem_timedwait(&rings_, &deadline);
    silence();
  }

 private:
  void silence() {
    while (sem_trywait(&rings_) == 0) {
    }
  }

  sem_t rings_{};
};

}  // namespace mtc
