#pragma once

#include <atomic>
#include <ctime>
#include <memory>
#include <mutex>

#include "device/backoff.h"
#include "device/device.h"
#include "python/bell.h"

namespace mtc {

// Note [When to pull]
// While two threads want the GIL, each operator that lets go of it hands it over, and the step
// stands still for two wake-ups. So a pull costs a step that is bound by its launches several times
// its own length. It costs about its length while the consumer sleeps, as it does in backward().
// A reader with time to spare therefore waits for that. A pull costs nothing while the GPU
// is still at the step before. The consumer may then spin in a synchronisation, which is no sleep.

// The reader's wait before a pull. Any thread may call any method, with or without the GIL.
class Rest {
 public:
  // On the consumer's thread. The rest lasts for `least`, and then until that thread sleeps, but no
  // longer than `most`. It ends after `least` if the GPU has not reached `step_end`, which may be
  // null.
  void begin(Clock::duration least, Clock::duration most, const EventPtr& step_end);
  void end() { latest_ = Deadline(); }

  bool is_over() const { return Clock::now() >= latest_.load(); }
  // Sleeps for a part of the rest, or until the bell rings.
  void doze(Bell& bell);

 private:
  bool consumer_sleeps() const;
  bool gpu_is_behind();

  std::atomic<Deadline> earliest_ = Deadline();
  std::atomic<Deadline> latest_ = Deadline();
  std::atomic<Clock::duration> between_looks_ = Clock::duration();
  std::atomic<clockid_t> consumers_clock_ = CLOCK_THREAD_CPUTIME_ID;
  std::mutex mutex_;
  std::weak_ptr<Event> step_end_;
};

}  // namespace mtc
