#include "python/queue/totals.h"

#include <ctime>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "python/base/gil.h"
#include "python/base/runtime.h"

namespace mtc {
namespace {

using Seconds = std::chrono::duration<double>;

// The most that this thread can have computed during a pull of this length. Its CPU clock takes a
// system call, so the clock is read only after long pulls, and the result counts from the last
// reading.
double computed_within(double seconds) {
  constexpr double kShortestChecked = 1e-3;
  thread_local double last_reading = 0;
  timespec now{};
  if (seconds < kShortestChecked || clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now) != 0) {
    return seconds;
  }
  const Seconds reading = std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
  return reading.count() - std::exchange(last_reading, reading.count());
}

}  // namespace

StreamWaits::~StreamWaits() {
  forget_if_inherited();
}

// A forked child must not call CUDA, nor take a lock that the parent's threads may have held.
void StreamWaits::forget_if_inherited() {
  if (generation_ == process_generation()) {
    return;
  }
  for (StopwatchPtr& wait : pending_) {
    std::ignore = wait.release();
  }
  pending_.clear();
  generation_ = process_generation();
}

void StreamWaits::add(StopwatchPtr wait) {
  seconds();
  pending_.push_back(std::move(wait));
}

double StreamWaits::seconds() {
  forget_if_inherited();
  try {
    for (; !pending_.empty(); pending_.pop_front()) {
      const std::optional<double> waited = pending_.front()->seconds();
      if (!waited) {
        break;
      }
      seconds_ += *waited;
    }
  } catch (const std::runtime_error&) {
    pending_.clear();  // The GPU has failed, which the next copy reports.
  }
  return seconds_;
}

void Totals::add(QueuedBatch& batch) {
  Copy& copy = *batch.copy;
  const Tally& tally = copy.tally();
  ++batches;
  worker_batches += batch.is_packet ? 1 : 0;
  early_batches += batch.was_early ? 1 : 0;
  bytes += tally.bytes;
  packed_tensors += tally.packed;
  large_tensors += tally.large;
  own_to_leaves += tally.own_to;
  deferred_images += tally.made_images;
  decoded_images += tally.decoded_files;
  redone_images += tally.redone_images;
  own_to_types.insert(tally.own_to_types.begin(), tally.own_to_types.end());
  source_seconds += batch.source_seconds;
  staging_seconds += batch.copy_start_seconds + copy.background_seconds();
  state_seconds += batch.state_seconds;
  pull_seconds += batch.pull_seconds;
  pull_cpu_seconds += batch.pull_cpu_seconds;
  if (StopwatchPtr wait = copy.take_stream_wait()) {
    stream_waits.add(std::move(wait));
  }
}

PullTimer::PullTimer(bool counts)
    : began_(counts ? Clock::now() : kNever), without_gil_before_(time_without_gil) {}

void PullTimer::stop(QueuedBatch& pulled) const {
  if (began_ != kNever) {
    const Seconds held = (Clock::now() - began_) - (time_without_gil - without_gil_before_);
    pulled.pull_seconds = std::max(held.count() - pulled.source_seconds, 0.0);
    pulled.pull_cpu_seconds = computed_within(pulled.pull_seconds);
  }
}

}  // namespace mtc
