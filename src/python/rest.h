#pragma once

#include <atomic>
#include <ctime>

#include "device/backoff.h"
#include "python/bell.h"

namespace mtc {

// Note [When to pull]
// While two threads want the GIL, each operator that lets go of it hands it over, and the step
// stands still for two wake-ups. So a pull costs a step that is bound by its launches several times
// its own length. It costs nothing while the consumer sleeps, as it does all through backward().
// A reader with time to spare therefore waits for that.

// The reader's wait before a pull. Any thread may call any method, with or without the GIL.
class Rest {
 public:
  // On the consumer's thread. The rest lasts for `least`, and then until that thread sleeps, but no
  // longer than `most`.
  void begin(Clock::duration least, Clock::duration most);
  void end() { latest_ = Deadline(); }

  bool is_over() const { return Clock::now() >= latest_.load(); }
  // Sleeps for a part of the rest, or until the bell rings.
  void doze(Bell& bell);

 private:
  bool consumer_sleeps() const;

  std::atomic<Deadline> earliest_ = Deadline();
  std::atomic<Deadline> latest_ = Deadline();
  std::atomic<Clock::duration> between_looks_ = Clock::duration();
  std::atomic<clockid_t> consumers_clock_ = CLOCK_THREAD_CPUTIME_ID;
};

}  // namespace mtc
