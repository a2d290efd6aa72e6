#include "python/queue/batch_queue.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "python/base/errors.h"
#include "python/base/gil.h"

namespace mtc {

BatchQueue::BatchQueue(std::shared_ptr<Totals> totals, Callbacks callbacks)
    : totals_(std::move(totals)),
      callbacks_(std::move(callbacks)),
      mode_(callbacks_.advance.is_none() ? Mode::kInline : Mode::kPaused) {}

void BatchQueue::attach(SourceIterator::Parts parts) {
  const auto hidden = hide_from_collector();
  const auto earlier = std::exchange(iterator_, std::make_shared<SourceIterator>(std::move(parts)));
  pulled_from_iterator_ = 0;
  ended_ = false;
}

py::object BatchQueue::next() {
  if (PyErr_CheckSignals() != 0) {  // A consumer such as list() runs no Python that would check.
    throw py::error_already_set();
  }
  if (inherited()) {
    throw std::runtime_error("this iterator was made before a fork, and belongs to the parent");
  }
  if (asked_at_ != kNever) {
    throw std::runtime_error("this iterator is in next() already; it serves one thread at a time");
  }
  const auto hidden = hide_from_collector();
  asked_at_ = Clock::now();
  const auto answered = c10::make_scope_exit([&] { asked_at_ = kNever; });
  if (fill()) {
    return deliver();
  }
  stop_uploads();
  release_sources(true);
  release_carriers();
  if (delivered_at_ != kNever) {
    count_wait(true);  // A loader shuts its workers down as it ends.
    delivered_at_ = kNever;
  }
  return {};
}

// Makes sure that a batch is queued, and returns false if the source has ended instead.
bool BatchQueue::fill() {
  while (mode_ != Mode::kClosed) {
    const bool is_drained = ended_ && queued_.empty();
    if (is_drained && callbacks_.advance.is_none()) {
      ended_ = false;  // As in a plain loop, a further next() asks the source again.
      return false;
    }
    if (is_drained || mode_ == Mode::kPaused) {
      // An interrupt may come between read_ahead() and the start of the thread.
      auto undo = c10::make_scope_exit([&] { pause(); });
      call(py::object(callbacks_.advance));
      undo.release();
      continue;
    }
    while (mode_ == Mode::kInline && may_pull()) {
      pull(py::handle());
    }
    await_batch();
    if (!queued_.empty()) {
      return true;
    }
  }
  return false;
}

bool BatchQueue::may_pull() const {
  // The consumer's thread pulls just before a delivery, so one batch is about to go.
  const size_t room = lead_ + (mode_ == Mode::kThread ? 0 : 1);
  const bool may_lead =
      queued_.size() < room && static_cast<double>(pulled_from_iterator_) < limit_ && !after_error_;
  return iterator_ && !ended_ && (is_starved() || may_lead);
}

// See Note [Who owns a batch].
void BatchQueue::pull(py::handle note) {
  const auto hidden = hide_from_collector();
  const bool on_consumers_thread = !note;
  const PullTimer timer(!on_consumers_thread);
  const std::shared_ptr<SourceIterator> iterator = iterator_;
  if (iterator && !pulling_) {
    release_sources(
        !iterator->is_from_workers());  // The source may refill its last batch's memory.
  }
  if (!iterator_) {
    return;
  }
  const BatchPtr pulled = pulling_ = pulling_ ? pulling_ : std::make_shared<QueuedBatch>();
  read(*iterator, *pulled, on_consumers_thread);
  if (pulled != pulling_) {
    return;  // The source's code, or another thread, has dropped it.
  }
  if (pulled->is_end) {
    ended_ = true;
    pulling_.reset();
    for_consumer_.notify();
    return;
  }
  if (!pulled->error) {
    iterator->start_copy(*pulled, on_consumers_thread);
  } else if (!on_consumers_thread) {
    call(note, pulled->error);
  }
  if (pulled->copy && !on_consumers_thread) {
    pulled->copy->prepare();
  }
  timer.stop(*pulled);
  if (pulled == pulling_) {
    post(pulled);
    release_sources(false);
  }
}

void BatchQueue::read(const SourceIterator& iterator, QueuedBatch& pulled,
                      bool on_consumers_thread) {
  in_source_ = true;
  const auto left = c10::make_scope_exit([&] { in_source_ = false; });
  if (!pulled.is_read) {
    iterator.read(pulled, on_consumers_thread);
  }
  if (!pulled.is_end && !callbacks_.record_state.is_none()) {
    const Deadline began = Clock::now();
    call(py::object(callbacks_.record_state), py::int_(delivered_ + std::ssize(queued_) + 1));
    pulled.state_seconds += seconds_between(began, Clock::now());
  }
}

void BatchQueue::post(const BatchPtr& pulled) {
  queued_.push_back(pulled);
  pulling_.reset();
  ++pulled_from_iterator_;
  after_error_ = static_cast<bool>(pulled->error);
  if (mode_ == Mode::kThread) {
    for_consumer_.notify();
  }
  pulled->batch = py::object();
}

void BatchQueue::fail(py::object error) {
  const auto hidden = hide_from_collector();
  if (mode_ != Mode::kClosed) {
    queued_.push_back(std::make_shared<QueuedBatch>());
    queued_.back()->error = std::move(error);
    after_error_ = true;
    for_consumer_.notify();
  }
}

// A copy can release the GIL, and another thread may then change the members. So this works on a
// snapshot.
void BatchQueue::release_sources(bool wait) {
  c10::SmallVector<BatchPtr, 4> batches(unfinished_.begin(), unfinished_.end());
  // Of the queued batches, only the newest can still read its source, as earlier pulls have waited.
  if (!queued_.empty()) {
    batches.push_back(queued_.back());
  }
  for (const BatchPtr& each : batches) {
    if (!each->copy || each->copy->release_sources(wait)) {
      std::erase(unfinished_, each);
    }
  }
}

void BatchQueue::await_batch() {
  while (mode_ == Mode::kThread && queued_.empty() && !ended_) {
    for_reader_->notify();
    without_gil([&] { for_consumer_.wait_for(kSignalInterval); });
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

// See Note [Who owns a batch].
py::object BatchQueue::deliver() {
  const BatchPtr front = queued_.front();
  if (front->error) {
    pass(front);
    raise_again(std::exchange(front->error, {}));
  }
  Copy& copy = *front->copy;
  // Whatever a signal handler raises during these waits is no fault of the batch. The first wait is
  // for the GPU, so it counts as part of the step.
  const DeviceStream consumer = current_stream_of(copy.target());
  asked_at_ += limiter_.hold_back(consumer);
  release_carriers();
  copy.await_handover();
  if (lead_ == 0 && !front->is_private) {
    copy.release_sources(true);  // As after `.to()`, the step may write to the source's memory.
  }
  py::object batch;
  bool is_spent = false;
  try {
    batch = take(*front, consumer, is_spent);
  } catch (const py::error_already_set& error) {
    if (is_spent || error.matches(PyExc_Exception)) {
      pass(front);
    }
    throw;
  } catch (const std::exception&) {
    pass(front);
    throw;
  }
  pass(front);
  totals_->add(*front);
  count_wait(delivered_at_ == kNever);
  // A batch in the consumer's own stream frees its memory in order, so it counts as 0 bytes.
  limiter_.count_delivery(copy.in_callers_stream() ? 0 : copy.tally().bytes);
  return batch;
}

py::object BatchQueue::take(QueuedBatch& front, const DeviceStream& consumer, bool& is_spent) {
  if (!front.taken_on) {
    front.batch = front.copy->take();
    front.taken_on = consumer.stream;
  } else if (front.taken_on != consumer.stream) {  // An interrupted call has taken it.
    consumer.device->wait(consumer.stream, *consumer.device->record(*front.taken_on));
    use_on(front.batch, consumer, consumer.device->tracks_use());
  }
  if (callbacks_.last_steps.is_none()) {
    return std::exchange(front.batch, {});
  }
  is_spent = callbacks_.transforms;  // A transform may work in place, so it is never called twice.
  return call(py::object(callbacks_.last_steps), front.batch);
}

void BatchQueue::pass(const BatchPtr& front) {
  if (queued_.empty() || queued_.front() != front) {
    return;  // The batch has been dropped meanwhile.
  }
  queued_.pop_front();
  ++delivered_;
  if (mode_ == Mode::kThread) {
    for_reader_->notify();
  } else if (iterator_) {
    iterator_->resume_uploads();
  }
  // Dropping a copy that still reads its sources would wait for the GPU.
  if (front->copy && front->copy->reads_sources()) {
    unfinished_.push_back(front);
  }
  if (auto carriers = front->copy ? front->copy->take_carriers() : nullptr) {
    scattering_.emplace_back(new Scattering{{}, std::move(carriers)});
  }
  front->batch = py::object();
}

void BatchQueue::release_carriers() {
  while (!scattering_.empty() && !scattering_.front()->carriers->are_in_use()) {
    scattering_.pop_front();
  }
}

void BatchQueue::count_wait(bool is_start_or_end) {
  if (delivered_at_ != kNever) {
    totals_->consumer_seconds += seconds_between(delivered_at_, asked_at_);
  }
  delivered_at_ = Clock::now();
  totals_->add_wait(seconds_between(asked_at_, delivered_at_), is_start_or_end);
}

void BatchQueue::read_ahead(size_t lead, double limit, bool on_thread) {
  if (mode_ != Mode::kClosed) {
    lead_ = lead;
    limit_ = limit;
    mode_ = on_thread ? Mode::kThread : Mode::kInline;
  }
}

void BatchQueue::pause() {
  if (mode_ != Mode::kClosed) {
    mode_ = Mode::kPaused;
  }
  for_reader_->notify();
  for_consumer_.notify();
}

// Dropping an object may let go of the GIL or run any code, so each member is emptied first.
void BatchQueue::drop() {
  const auto hidden = hide_from_collector();
  after_error_ = false;
  ended_ = false;
  const auto queued = std::exchange(queued_, {});
  // A pull that is still inside the source stays, as its batch is newer than this call.
  const bool has_read = pulling_ && (pulling_->is_read || mode_ == Mode::kClosed);
  const BatchPtr pulled = has_read ? std::exchange(pulling_, nullptr) : nullptr;
}

void BatchQueue::close() {
  const auto hidden = hide_from_collector();
  mode_ = Mode::kClosed;
  pause();
  const Callbacks none{.last_steps = py::none(), .advance = py::none(), .record_state = py::none()};
  const Callbacks callbacks = std::exchange(callbacks_, none);
  const auto iterator = std::exchange(iterator_, nullptr);
  const auto unfinished = std::exchange(unfinished_, {});
  const auto scattering = std::exchange(scattering_, {});
  drop();
  if (iterator) {
    iterator->stop_uploads();
  }
}

void BatchQueue::stop_uploads() {
  const auto hidden = hide_from_collector();
  if (const std::shared_ptr<SourceIterator> iterator = iterator_) {
    iterator->stop_uploads();
  }
}

size_t BatchQueue::undelivered() const {
  const bool holds_one = pulling_ && (in_source_ || (pulling_->is_read && !pulling_->is_end));
  return queued_.size() + (holds_one ? 1 : 0);
}

int BatchQueue::traverse(visitproc visit, void* arg) const {
  if (calls_ > 0) {
    return 0;
  }
  Py_VISIT(callbacks_.last_steps.ptr());
  Py_VISIT(callbacks_.advance.ptr());
  Py_VISIT(callbacks_.record_state.ptr());
  int status = iterator_ ? iterator_->traverse(visit, arg) : 0;
  const auto visit_batch = [&](const BatchPtr& each) {
    status = status == 0 && each ? each->traverse(visit, arg) : status;
  };
  visit_batch(pulling_);
  std::ranges::for_each(queued_, visit_batch);
  std::ranges::for_each(unfinished_, visit_batch);
  return status;
}

}  // namespace mtc
