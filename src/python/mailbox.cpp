#include "python/mailbox.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ctime>
#include <stdexcept>
#include <utility>

#include "plan/limits.h"
#include "python/errors.h"
#include "python/gil.h"

namespace mtc {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr auto kLongestSpin = std::chrono::milliseconds(2);
// An event costs a shorter step too much.
constexpr auto kShortestMarkedStep = std::chrono::milliseconds(4);

Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
}

py::object feed_of(py::handle outlet) {
  return outlet.attr("read_ahead").attr("feed");
}

// The most that this thread can have computed during a pull of this length. Its CPU clock takes a
// system call, so that is read after long pulls alone, and counts from the last reading.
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

Mailbox::Mailbox(std::shared_ptr<Totals> totals, size_t depth, double head_start_share,
                 double longest_head_start)
    : totals_(std::move(totals)),
      depth_(depth),
      head_start_share_(head_start_share),
      longest_head_start_(longest_head_start) {}

py::object Mailbox::next(py::handle outlet) {
  if (inherited()) {
    throw std::runtime_error("this iterator was made before a fork, and belongs to the parent");
  }
  if (asked_at_ != kNever) {
    throw std::runtime_error("this iterator is in next() already; it serves one thread at a time");
  }
  asked_at_ = Clock::now();
  const auto answered = c10::make_scope_exit([&] { asked_at_ = kNever; });
  last_step_ = delivered_at_ == kNever ? Clock::duration() : asked_at_ - delivered_at_;
  if (coasting_ && entries_.empty()) {
    pull_with_tap(outlet);
  }
  if (coasting_ && !entries_.empty()) {
    return deliver(outlet);
  }
  coasting_ = false;
  do {
    if (streaming_) {
      await_entry();
      continue;
    }
    try {
      call(outlet.attr("read_ahead").attr("advance"));
    } catch (const py::error_already_set&) {
      halt();  // An interrupt may have come between stream() and the start of the thread.
      throw;
    }
  } while (entries_.empty());
  return deliver(outlet);
}

// It ends the coasting at anything unusual, and the reader then goes on with the same entry.
void Mailbox::pull_with_tap(py::handle outlet) {
  readings_.release(false);
  const std::shared_ptr<const Tap> tap = tap_;
  if (!tap || pulling_ || !readings_.empty() || !tap->suits_this_thread()) {
    return;
  }
  const py::object iterator = feed_of(outlet).attr("tapped");
  bool stream_is_idle = tap->finds_stream_idle();
  // Python code runs in these steps, and may halt the mailbox.
  while (coasting_ && may_pull()) {
    const std::shared_ptr<Entry> entry = begin_pull();
    entry->read_from(iterator);
    if (!coasting_ || !tap->start_copy(*entry, stream_is_idle, !finisher_) || !coasting_) {
      entry->early.reset();
      coasting_ = false;
      return;
    }
    put(entry);
  }
  if (seconds_between(asked_at_, Clock::now()) >
      tap->longest_pull() * static_cast<double>(entries_.size())) {
    tap_.reset();
  }
}

void Mailbox::start_late_copy(Entry& entry) {
  entry.start_copy(entry.late_copy);
  entry.late_copy = nullptr;
  if (!entry.copy.is_none()) {
    readings_.add(entry.copy);
  }
}

void Mailbox::await_entry() {
  while (streaming_ && entries_.empty()) {
    const Clock::duration spin = turns_.are_taken() ? turn_length_ : Clock::duration();
    for_consumer_.silence();
    without_gil([&] {
      rest_.end();
      for_reader_.ring();
      if (!for_consumer_.spin_for(spin)) {
        for_consumer_.wait_for(kSignalInterval);
      }
    });
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

// See Note [Who owns a batch].
py::object Mailbox::deliver(py::handle outlet) {
  const std::shared_ptr<Entry> entry = entries_.front();
  if (entry->early) {
    pass(entry);
    py::object batch = entry->early->take();
    count(*entry, entry->early->tally());
    return batch;
  }
  const Deadline late_since = entry->late_copy ? Clock::now() : kNever;
  if (entry->late_copy) {
    start_late_copy(*entry);
  }
  if (!entry->error.is_none()) {
    pass(entry);
    raise(std::exchange(entry->error, py::none()));
  }
  Copy& copy = entry->copy.cast<Copy&>();
  // Whatever a signal handler raises during these waits is no fault of the batch. The first is for
  // the GPU, so it counts as part of the step.
  const DeviceStream consumer = current_stream_of(copy.target());
  const Clock::duration held_back = pacer_.hold_back(consumer);
  asked_at_ += held_back;
  pacer_.mark_step_end(consumer, streaming_ && last_step_ >= kShortestMarkedStep);
  copy.await_handover();
  py::object batch;
  try {
    if (finisher_ && delivered_at_ == kNever) {
      finisher_->follow_consumer();
    }
    batch = finisher_ ? finisher_->finish(*entry, copy, feed_of(outlet).attr("last_steps"))
                      : copy.take();
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_Exception) || entry->spent) {
      pass(entry);
    }
    throw;
  } catch (const std::exception&) {
    pass(entry);
    throw;
  }
  pass(entry);
  totals_->staging_seconds += copy.background_seconds();
  if (StopwatchPtr wait = copy.take_stream_wait()) {
    totals_->stream_waits.add(std::move(wait));
  }
  count(*entry, copy.tally());
  last_late_work_ =
      late_since == kNever ? Clock::duration() : delivered_at_ - late_since - held_back;
  // What a transform returns may be of any size. The stream's own memory is reused at once.
  const int64_t held = copy.in_callers_stream() ? 0 : copy.tally().bytes;
  pacer_.count_delivery(finisher_ && finisher_->has_transformed() ? kMiB : held);
  coasting_ &= copy.tally().bytes <= (tap_ ? kMaxBriefGatherBytes : kMiB);
  return batch;
}

void Mailbox::pass(const std::shared_ptr<Entry>& entry) {
  if (entries_.empty() || entries_.front() != entry) {
    return;  // Another thread has cleared the mailbox meanwhile.
  }
  entries_.pop_front();
  ++delivered_;
  if (streaming_ && !turns_.are_taken()) {
    begin_rest();
    for_reader_.ring();
  }
}

// See Note [When to pull].
void Mailbox::begin_rest() {
  // A shorter sleep overshoots by more than its length.
  constexpr auto kShortest = std::chrono::microseconds(100);
  const bool can_spare = !entries_.empty() && delivered_at_ != kNever;
  const double step = can_spare ? seconds_between(delivered_at_, asked_at_) : 0;
  // The GPU may be idle until the step's first launch, which the reader would hold up.
  const auto least = duration_of(std::min(step * head_start_share_, longest_head_start_));
  if (least >= kShortest) {
    rest_.begin(least, (duration_of(step) * 3 / 4) - last_pull_, pacer_.step_end());
  } else {
    rest_.end();
  }
}

void Mailbox::count(const Entry& entry, const Tally& tally) {
  Totals& totals = *totals_;
  ++totals.batches;
  totals.worker_batches += entry.from_worker ? 1 : 0;
  totals.bytes += tally.bytes;
  totals.packed_tensors += tally.packed;
  totals.large_tensors += tally.large;
  totals.own_to_leaves += tally.own_to;
  totals.source_seconds += entry.source_seconds;
  totals.staging_seconds += entry.start_seconds;
  totals.state_seconds += entry.state_seconds;
  totals.pull_seconds += entry.pull_seconds;
  totals.pull_cpu_seconds += entry.pull_cpu_seconds;
  totals.own_to_types.insert(tally.own_to_types.begin(), tally.own_to_types.end());
  if (delivered_at_ != kNever) {
    totals.consumer_seconds += seconds_between(delivered_at_, asked_at_);
  }
  delivered_at_ = Clock::now();
  totals.wait_seconds += seconds_between(asked_at_, delivered_at_);
}

bool Mailbox::may_pull() const {
  // A reader on the consumer's thread pulls just before a delivery, so one entry is about to go.
  const size_t room = depth_ + (streaming_ ? 0 : 1);
  return starved() ||
         (entries_.size() < room && static_cast<double>(posted()) < limit_ && !after_error_);
}

// Returns once the consumer asks for more, or is long in coming.
void Mailbox::yield_turn() {
  const Clock::duration span = turn_length_ * static_cast<int64_t>(entries_.size());
  bool asked = false;
  for_reader_.silence();
  without_gil([&] {
    for_consumer_.ring();
    asked = for_reader_.spin_for(span);
  });
  turns_.note_wait(asked);
}

bool Mailbox::await_turn() {
  const auto resting = [&] { return streaming_ && !rest_.is_over(); };
  if (turns_.are_taken() && streaming_ && !entries_.empty()) {
    yield_turn();
  }
  // Letting go of the GIL can cost a whole switch interval, so it is kept if there is work.
  while (streaming_ && (!may_pull() || resting())) {
    const bool blocked = !may_pull();
    for_reader_.silence();
    without_gil([&] {
      if (blocked) {
        for_reader_.wait();
      }
      while (resting()) {
        rest_.doze(for_reader_);
      }
    });
  }
  turn_began_ = Clock::now();
  without_gil_before_turn_ = time_without_gil;
  return streaming_;
}

void Mailbox::put(const std::shared_ptr<Entry>& entry) {
  if (entry->posted) {
    return;
  }
  entries_.push_back(entry);
  entry->posted = true;
  if (pulling_ == entry) {
    pulling_.reset();
  }
  if (const Deadline began = std::exchange(turn_began_, kNever); began != kNever && streaming_) {
    last_pull_ = Clock::now() - began;
    const Seconds held = last_pull_ - (time_without_gil - without_gil_before_turn_);
    entry->pull_seconds = std::max(held.count() - entry->sources_own_seconds, 0.0);
    entry->pull_cpu_seconds = computed_within(entry->pull_seconds);
    if (entry->from_worker && delivered_at_ != kNever) {
      const Clock::duration ours = duration_of(entry->pull_seconds) + last_late_work_;
      turns_.weigh(last_step_, ours);
      turn_length_ = std::min<Clock::duration>(3 * ours, kLongestSpin);
    } else {
      turns_.end();
    }
  }
  after_error_ = !entry->error.is_none();
  // A consumer that spins is rung once the GIL is free.
  if (streaming_ && !turns_.are_taken()) {
    for_consumer_.ring();
  }
  entry->batch = py::none();
}

std::shared_ptr<Entry> Mailbox::begin_pull() {
  if (!pulling_) {
    pulling_ = std::make_shared<Entry>();
  }
  return pulling_;
}

void Mailbox::end_pull() {
  const std::shared_ptr<Entry> dropped = std::exchange(pulling_, nullptr);
}

void Mailbox::coast(std::shared_ptr<const Tap> tap) {
  coasting_ = true;
  tap_ = std::move(tap);
}

void Mailbox::stream() {
  streaming_ = true;
}

void Mailbox::halt() {
  streaming_ = false;
  coasting_ = false;
  turns_.end();
  for_reader_.ring();
  for_consumer_.ring();
}

void Mailbox::clear() {
  after_error_ = false;
  end_pull();
  // Dropping a copy may release the GIL, so the member is emptied first.
  for (const std::shared_ptr<Entry>& entry : std::exchange(entries_, {})) {
    entry->drop_error();
  }
}

double Mailbox::starved_seconds() const {
  return starved() ? seconds_between(asked_at_, Clock::now()) : 0;
}

}  // namespace mtc
