#include "python/rest.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace mtc {

void Rest::begin(Clock::duration least, Clock::duration most, const EventPtr& step_end) {
  constexpr int kLooks = 12;
  {
    const std::scoped_lock lock(mutex_);
    step_end_ = step_end;
  }
  clockid_t clock{};
  const bool can_look = pthread_getcpuclockid(pthread_self(), &clock) == 0;
  const Deadline now = Clock::now();
  consumers_clock_ = clock;
  between_looks_ = most / kLooks;
  earliest_ = now + least;
  latest_ = now + (can_look ? std::max(least, most) : least);
}

void Rest::doze(Bell& bell) {
  const Deadline now = Clock::now();
  Deadline latest = latest_;
  if (const Deadline earliest = earliest_; now < earliest) {
    bell.wait_for(std::min(earliest, latest) - now);
  } else if (gpu_is_behind() || consumer_sleeps()) {
    latest_.compare_exchange_strong(latest, Deadline());
  } else {
    bell.wait_for(std::min(between_looks_.load(), latest - now));
  }
}

// It asks once in each rest.
bool Rest::gpu_is_behind() {
  EventPtr step_end;
  {
    const std::scoped_lock lock(mutex_);
    step_end = std::exchange(step_end_, {}).lock();
  }
  try {
    return step_end && !step_end->done();
  } catch (const std::exception&) {
    return false;  // The next copy reports a device that has failed.
  }
}

// A running thread's clock moves between two readings. Where it is coarser, the rest is its least.
bool Rest::consumer_sleeps() const {
  const auto read = [clock = consumers_clock_.load()] {
    timespec time{};
    clock_gettime(clock, &time);
    return time.tv_nsec;
  };
  const auto first = read();
  return read() == first;
}

}  // namespace mtc
