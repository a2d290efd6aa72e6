#include "python/rest.h"

#include <pthread.h>

#include <algorithm>

namespace mtc {

void Rest::begin(Clock::duration least, Clock::duration most) {
  constexpr int kLooks = 12;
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
  } else if (consumer_sleeps()) {
    latest_.compare_exchange_strong(latest, Deadline());
  } else {
    bell.wait_for(std::min(between_looks_.load(), latest - now));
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
