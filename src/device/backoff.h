#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace mtc {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

inline double seconds_between(Deadline begin, Deadline end) {
  return std::chrono::duration<double>(end - begin).count();
}

// Paces a loop that waits for a GPU. Its blocking calls either spin for ever or wake late, and
// none can be interrupted. This spins for as long as a typical copy takes, and then naps.
class Backoff {
 public:
  explicit Backoff(Clock::duration spin = std::chrono::milliseconds(4)) : spin_(spin) {}

  // Returns false, at once, when the deadline has passed.
  bool pause(Deadline deadline = kNever) {
    using std::chrono::microseconds;
    const Deadline now = Clock::now();
    if (now >= deadline) {
      return false;
    }
    if (start_ == kNever) {
      start_ = now;
    }
    const Clock::duration waited = now - start_;
    if (waited >= spin_) {
      std::this_thread::sleep_for(
          std::clamp<Clock::duration>(waited / 64, microseconds(20), microseconds(500)));
    } else if (waited >= microseconds(50)) {
      std::this_thread::yield();
    }
    return true;
  }

 private:
  Clock::duration spin_;
  Deadline start_ = kNever;
};

}  // namespace mtc
