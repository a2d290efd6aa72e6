#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "device/backoff.h"
#include "engine/producers.h"
#include "engine/request.h"
#include "engine/results.h"
#include "engine/sender.h"

namespace mtc {

enum class Phase : uint8_t {
  kNew,
  kOpen,  // memory is allocated, and the steps can be claimed
  kMade,  // the output tensors exist
  kSent,  // the CPU's part is over, and every copy is queued
  kDone,  // the outputs hold their values
};

// One transfer's life. Its work is open() and then a list of steps, each claimed by whichever
// thread comes first: a worker, or the caller who would otherwise wait. So no transfer depends on
// a worker being scheduled. Neither throws: the first error is kept, and the transfer still runs
// through its phases, doing nothing but mark the end of what it had queued.
class Transfer {
 public:
  // Runs on the caller's thread, whose streams it captures.
  Transfer(Request request, StagingPool& pool);

  // Whether waking a thread would take about as long as the work.
  bool cheap() const { return cheap_; }
  // Whether open() is, so that the workers can be woken straight for the steps.
  bool opens_cheaply() const { return opens_cheaply_; }
  // Whether open() may run: the CPU never reads a source that a GPU is still writing.
  bool gate_open() noexcept;

  // Returns the number of steps to the first caller, and 0 to all others.
  size_t open() noexcept;
  // Returns false if there was none to claim.
  bool step() noexcept;
  // Skips the steps that have not begun.
  void cancel() noexcept;

  bool reached(Phase phase) noexcept;
  // Waits for other threads or the GPU, and does no work. Returns false at the deadline.
  bool await(Phase phase, Deadline deadline) noexcept;
  bool reads_sources() noexcept;
  // Any failure so far.
  std::exception_ptr error() const;

  // From kMade on, once. They must outlive the copies, or be ordered after them by make_wait().
  Results take_results() { return std::move(results_); }
  // From kSent on.
  void make_wait(const DeviceStream& consumer) const { sender_.make_wait(consumer); }
  Clock::duration staging_time() const { return sent_at_ - opened_at_; }

 private:
  template <typename Work>
  void attempt(Work&& work) noexcept;
  void fail(std::exception_ptr error) noexcept;
  void enter(Phase phase) noexcept;
  void finish() noexcept;

  Request request_;
  Producers producers_;
  bool opens_cheaply_;
  bool cheap_;
  Layout layout_;
  Results results_;
  Sender sender_;

  size_t staging_steps_ = 0;
  size_t tensor_steps_ = 0;
  Deadline opened_at_;
  Deadline sent_at_;
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<size_t> next_step_ = 0;
  std::atomic<size_t> steps_left_ = 0;
  std::atomic<size_t> tensor_steps_left_ = 0;
  std::atomic<Phase> phase_ = Phase::kNew;

  mutable std::mutex mutex_;
  std::condition_variable phase_changed_;
  std::exception_ptr error_;
};

}  // namespace mtc
