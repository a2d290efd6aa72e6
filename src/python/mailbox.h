#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>

#include "python/bell.h"
#include "python/entry.h"
#include "python/finisher.h"
#include "python/pacer.h"
#include "python/readings.h"
#include "python/rest.h"
#include "python/runtime.h"
#include "python/tap.h"
#include "python/totals.h"
#include "python/turns.h"

namespace mtc {

// The entries between one reader and one consumer. Every method needs the GIL, which guards it.
class Mailbox : public OwnedByProcess {
 public:
  // With an entry to spare, a reader on a thread lets `head_start_share` of the consumer's last
  // step pass before it looks for a time to pull, and at most `longest_head_start` seconds.
  Mailbox(std::shared_ptr<Totals> totals, size_t depth, double head_start_share,
          double longest_head_start);

  // Hands the first entry over: returns its batch, or raises its error. Unless a thread is
  // streaming, it first calls `outlet.read_ahead.advance()`, which provides an entry or a thread,
  // or raises.
  py::object next(py::handle outlet);

  // The one rule of reading ahead. A consumer that waits is always served. Beyond that, at most
  // `depth` entries are ahead, none past the limit, and none behind an error.
  bool may_pull() const;
  // Waits until may_pull(). Returns false when the thread is to leave.
  bool await_turn();
  // Does nothing for an entry that it has taken before.
  void put(const std::shared_ptr<Entry>& entry);

  // Says that a thread will fill the mailbox, and that it is to leave.
  void stream();
  void halt();
  bool streaming() const { return streaming_; }
  // Until it is empty or halted, small entries are delivered without advance(). A reader on the
  // consumer's thread then pulls several in a row, and only the first finds the code cold.
  // A tap, if there is one, makes those pulls from the feed's `tapped`.
  void coast(std::shared_ptr<const Tap> tap);
  // Whether the consumer had better start a copy itself. See Note [Taking turns].
  bool takes_turns() const { return turns_.are_taken(); }

  // The entry of the pull that is under way or was cut short, or null.
  const std::shared_ptr<Entry>& pulling() const { return pulling_; }
  // That entry, or else a new one.
  std::shared_ptr<Entry> begin_pull();
  void end_pull();
  Readings& readings() { return readings_; }

  // Lets `count` more entries than have been delivered be read ahead.
  void set_limit(double count) { limit_ = static_cast<double>(delivered_) + count; }
  // The time until the next delivery is no step of the consumer's.
  void forget_last_delivery() { delivered_at_ = kNever; }
  // From now on each batch passes through a Finisher, with the feed's `last_steps`.
  void finish_batches() { finisher_.emplace(); }
  void clear();

  const std::shared_ptr<Totals>& totals() const { return totals_; }
  size_t size() const { return entries_.size(); }
  int64_t delivered() const { return delivered_; }
  int64_t posted() const { return delivered_ + static_cast<int64_t>(entries_.size()); }
  // For how long the consumer has been waiting for an entry, or 0.
  double starved_seconds() const;

 private:
  bool starved() const { return asked_at_ != kNever && entries_.empty(); }
  void pull_with_tap(py::handle outlet);
  void await_entry();
  void start_late_copy(Entry& entry);
  py::object deliver(py::handle outlet);
  void pass(const std::shared_ptr<Entry>& entry);
  void begin_rest();
  void yield_turn();
  void count(const Entry& entry, const Tally& tally);

  std::shared_ptr<Totals> totals_;
  size_t depth_;
  double head_start_share_;
  double longest_head_start_;
  std::deque<std::shared_ptr<Entry>> entries_;
  std::shared_ptr<Entry> pulling_;
  Readings readings_;
  std::shared_ptr<const Tap> tap_;
  Pacer pacer_;
  std::optional<Finisher> finisher_;
  int64_t delivered_ = 0;
  double limit_ = 0;
  bool after_error_ = false;
  bool coasting_ = false;
  Turns turns_;
  Clock::duration last_step_{};
  Clock::duration last_pull_{};
  // What the consumer did of the last pull.
  Clock::duration last_late_work_{};
  // For how long each side spins for the other while they take turns.
  Clock::duration turn_length_{};
  // When the call of next() that is under way began.
  Deadline asked_at_ = kNever;
  Deadline delivered_at_ = kNever;
  // When the thread's pull began, and its time_without_gil by then. kNever between pulls.
  Deadline turn_began_ = kNever;
  Clock::duration without_gil_before_turn_{};
  // The reader looks at these two without the GIL.
  std::atomic<bool> streaming_ = false;
  Rest rest_;
  Bell for_reader_;
  Bell for_consumer_;
};

}  // namespace mtc
