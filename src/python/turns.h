#pragma once

#include <algorithm>

#include "device/backoff.h"

namespace mtc {

// Note [Taking turns]
// Where a step is shorter than a pull from workers, taking turns is quicker than handing the GIL to
// and fro, and the workers go on meanwhile. See Note [When to pull]. The reader then only receives
// a batch, which Ctrl-C must not cut short. The consumer copies it, because tensors are made and
// freed much faster in one CPU's cache.

// Decides whether the reader and the consumer take turns.
class Turns {
 public:
  bool are_taken() const { return taken_; }
  void end() {
    constexpr int kPullsBetweenTries = 64;
    until_try_ = taken_ ? kPullsBetweenTries : until_try_;
    taken_ = false;
  }

  // After each wait for the consumer. One that is late once may only have been descheduled.
  void note_wait(bool in_time) {
    late_waits_ = in_time ? 0 : late_waits_ + 1;
    if (late_waits_ >= kStrikes) {
      end();
    }
  }

  // After each pull from workers, with the time that it spent in Python.
  void weigh(Clock::duration step, Clock::duration pull) {
    if (!taken_) {
      // A step that shared the GIL seems longer than it is, so only a try can tell.
      until_try_ = std::max(until_try_ - 1, 0);
      taken_ = until_try_ == 0 && step < 2 * pull;
      long_steps_ = 0;
      late_waits_ = 0;
      return;
    }
    long_steps_ = step < pull ? 0 : long_steps_ + 1;
    if (long_steps_ == kStrikes) {
      end();
    }
  }

 private:
  static constexpr int kStrikes = 3;

  bool taken_ = false;
  int late_waits_ = 0;
  int long_steps_ = 0;
  // The first pulls are slow, and say nothing of the later ones.
  int until_try_ = 8;
};

}  // namespace mtc
