#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <set>
#include <string>

#include "device/device.h"

namespace mtc {

// The time that streams have waited for uploads, which is known only once they have.
class StreamWaits {
 public:
  StreamWaits() = default;
  ~StreamWaits();
  StreamWaits(const StreamWaits&) = delete;
  StreamWaits& operator=(const StreamWaits&) = delete;

  void add(StopwatchPtr wait);
  // Of those that are over.
  double seconds();

 private:
  void forget_if_inherited();

  int generation_ = 0;
  double seconds_ = 0;
  std::deque<StopwatchPtr> pending_;
};

// Sums over the delivered batches. PrefetchStats describes them. The GIL guards it.
struct Totals {
  int64_t batches = 0;
  int64_t worker_batches = 0;
  int64_t bytes = 0;
  int64_t packed_tensors = 0;
  int64_t large_tensors = 0;
  int64_t own_to_leaves = 0;
  double source_seconds = 0;
  double staging_seconds = 0;
  double state_seconds = 0;
  double wait_seconds = 0;
  double consumer_seconds = 0;
  double pull_seconds = 0;
  double pull_cpu_seconds = 0;
  StreamWaits stream_waits;
  std::set<std::string> own_to_types;

  // Python code that sleeps or blocks does not hold the GIL.
  double gil_seconds() const { return std::min(pull_seconds, pull_cpu_seconds); }
};

}  // namespace mtc
