#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <set>
#include <string>

#include "device/device.h"
#include "python/queue/queued_batch.h"

namespace mtc {

// The time that streams have waited for uploads, which is known only once they have.
class StreamWaits {
 public:
  StreamWaits() = default;
  ~StreamWaits();
  StreamWaits(const StreamWaits&) = delete;
  StreamWaits& operator=(const StreamWaits&) = delete;

  void add(StopwatchPtr wait);
  // The sum of the waits that are over.
  double seconds();

 private:
  void forget_if_inherited();

  int generation_ = 0;
  double seconds_ = 0;
  std::deque<StopwatchPtr> pending_;
};

// Sums over the delivered batches. PrefetchStats describes them. The GIL guards every member.
struct Totals {
  // Counts a batch that has been delivered.
  void add(QueuedBatch& batch);
  void add_wait(double seconds, bool is_start_or_end) {
    wait_seconds += seconds;
    start_seconds += is_start_or_end ? seconds : 0;
  }

  int64_t batches = 0;
  int64_t worker_batches = 0;
  int64_t early_batches = 0;
  int64_t bytes = 0;
  int64_t packed_tensors = 0;
  int64_t large_tensors = 0;
  int64_t own_to_leaves = 0;
  int64_t deferred_images = 0;
  int64_t decoded_images = 0;
  // The images that the kernels have left to Pillow.
  int64_t redone_images = 0;
  double source_seconds = 0;
  double staging_seconds = 0;
  double state_seconds = 0;
  double wait_seconds = 0;
  double start_seconds = 0;
  double consumer_seconds = 0;
  // `pull_seconds` is the reader's time in Python outside the source's own code. `pull_cpu_seconds`
  // is an upper bound on its CPU time there.
  double pull_seconds = 0;
  double pull_cpu_seconds = 0;
  StreamWaits stream_waits;
  std::set<std::string> own_to_types;

  // Python code that sleeps or blocks does not hold the GIL.
  double gil_seconds() const { return std::min(pull_seconds, pull_cpu_seconds); }
};

// Measures a pull's `pull_seconds` and `pull_cpu_seconds`.
class PullTimer {
 public:
  // Only a pull on the reader's own thread takes the GIL from a step.
  explicit PullTimer(bool counts);
  void stop(QueuedBatch& pulled) const;

 private:
  Deadline began_;
  Clock::duration without_gil_before_;
};

}  // namespace mtc
