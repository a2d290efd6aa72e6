#pragma once

#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <vector>

#include "engine/wakeup.h"
#include "python/base/runtime.h"
#include "python/queue/host_lead_limiter.h"
#include "python/queue/queued_batch.h"
#include "python/queue/source_iterator.h"
#include "python/queue/totals.h"

namespace mtc {

// The batches of one pass that have been read and not delivered. The GIL guards every member.
//
// A new queue reads on demand: next() pulls one batch and delivers it. After read_ahead(), pulls
// also happen before they are asked for, in next() or on another thread that calls pull().
class BatchQueue : public OwnedByProcess {
 public:
  // `_C.pyi` describes each callback. One that is not needed is None.
  struct Callbacks {
    py::object last_steps;
    bool transforms = false;
    py::object advance;
    py::object record_state;
  };

  BatchQueue(std::shared_ptr<Totals> totals, Callbacks callbacks);

  // Has the queue pull from this iterator from now on.
  void attach(SourceIterator::Parts parts);

  // Returns the next batch, or raises its error. The result is null at the end.
  py::object next();

  // The one rule of reading ahead: a consumer that waits is always served. Beyond that, at most
  // `lead` batches are ahead, none past the iterator's first `limit`, and none behind an error.
  bool may_pull() const;
  // Reads one batch, starts its copy and queues it. The reader's thread passes `note`, which is
  // called with any error of the source. The consumer's thread passes null.
  void pull(py::handle note);
  // Queues an error of the reader's thread that belongs to no batch.
  void fail(py::object error);

  // Ends a pause, and sets how far ahead and on which thread the source is read.
  void read_ahead(size_t lead, double limit, bool on_thread);
  // Tells the reader's thread to leave. The following next() calls `advance`.
  void pause();
  // Drops what has been read, and forgets the end.
  void drop();
  // Drops the batches, the iterator and the callbacks. From now on, next() finds the end.
  void close();
  void stop_uploads();

  // Keeps the time until the next delivery from being counted as a step of the consumer.
  void forget_last_delivery() { delivered_at_ = kNever; }

  bool is_read_by_thread() const { return mode_ == Mode::kThread; }
  bool has_ended() const { return ended_; }
  // Whether a pull is in the source's code, which may block for ever.
  bool is_in_source() const { return in_source_; }
  // Whether the consumer is waiting for a batch.
  bool is_starved() const { return asked_at_ != kNever && queued_.empty(); }
  // Counts the queued batches, and one that a pull has read or is reading.
  size_t undelivered() const;
  size_t size() const { return queued_.size(); }
  size_t waiting_uploads() const { return iterator_ ? iterator_->waiting_uploads() : 0; }
  int64_t delivered() const { return delivered_; }
  // This wakes the reader whenever may_pull() or is_read_by_thread() may have changed.
  const std::shared_ptr<Wakeup>& readers_wakeup() const { return for_reader_; }

  // Shows the garbage collector the Python objects that the queue holds.
  int traverse(visitproc visit, void* arg) const;

 private:
  enum class Mode : uint8_t { kInline, kThread, kPaused, kClosed };
  using BatchPtr = std::shared_ptr<QueuedBatch>;
  struct Scattering : OwnedByProcess {
    std::unique_ptr<HeldCarriers> carriers;
  };

  // While a call is under way, a frame holds the queue, and its members may be half changed.
  [[nodiscard]] auto hide_from_collector() {
    ++calls_;
    return c10::make_scope_exit([this] { --calls_; });
  }

  bool fill();
  void read(const SourceIterator& iterator, QueuedBatch& pulled, bool on_consumers_thread);
  void post(const BatchPtr& pulled);
  void release_sources(bool wait);
  void release_carriers();
  void await_batch();
  py::object deliver();
  py::object take(QueuedBatch& front, const DeviceStream& consumer, bool& is_spent);
  void pass(const BatchPtr& front);
  void count_wait(bool is_start_or_end);

  std::shared_ptr<Totals> totals_;
  Callbacks callbacks_;
  std::shared_ptr<SourceIterator> iterator_;
  Mode mode_;
  size_t lead_ = 0;
  double limit_ = std::numeric_limits<double>::infinity();
  // Each QueuedBatch is in one of these three: under way or cut short, waiting for its delivery,
  // or delivered while its copy still reads the source's memory.
  BatchPtr pulling_;
  std::deque<BatchPtr> queued_;
  std::vector<BatchPtr> unfinished_;
  // The carriers that the consumer's stream may still be reading, the oldest first.
  std::deque<OwnProcessPtr<Scattering>> scattering_;
  HostLeadLimiter limiter_;
  int64_t delivered_ = 0;
  int64_t pulled_from_iterator_ = 0;
  int calls_ = 0;
  bool ended_ = false;
  bool in_source_ = false;
  bool after_error_ = false;
  // When the call of next() that is under way began.
  Deadline asked_at_ = kNever;
  Deadline delivered_at_ = kNever;
  std::shared_ptr<Wakeup> for_reader_ = std::make_shared<Wakeup>();
  Wakeup for_consumer_;
};

}  // namespace mtc
