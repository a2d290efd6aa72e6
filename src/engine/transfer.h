#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "device/backoff.h"
#include "engine/gather_threads.h"
#include "engine/producers.h"
#include "engine/request.h"
#include "engine/results.h"
#include "engine/sender.h"

namespace mtc {

enum class Phase : uint8_t {
  kNew,
  kMade,  // the output tensors exist
  kSent,  // the CPU's part is over, and every copy is queued
  kDone,  // the outputs hold their values
};

// One transfer's state, and the stages that it passes through. The flow graph runs them on many
// threads, and run_alone() on one. No stage throws: the first error is kept, and the later stages
// still run, doing nothing but give back memory and mark the end of what was queued.
class Transfer {
 public:
  // Runs on the caller's thread, whose streams it captures. A download may take so much GPU memory.
  Transfer(Request request, StagingPool& pool, int64_t room_aside);

  // Whether the caller runs all of its stages.
  bool cheap() const { return way_ != Way::kGraph; }
  bool is_shared() const { return way_ == Way::kShared; }
  // See Note [Uploads in the caller's stream].
  bool in_callers_stream() const { return request_.in_callers_stream; }
  // See Note [Scattering at the hand-over].
  bool scatters_at_hand_over() const {
    return request_.options.independent && request_.separation == Separation::kAtHandOver;
  }
  const LeafList& leaves() const { return request_.leaves; }
  // Whether plan() is cheap, so that the caller need not leave it to another thread.
  bool plans_cheaply() const { return plans_cheaply_; }
  // Whether plan() queues work in the caller's stream, and so must run inside the caller's call.
  bool needs_caller() const { return needs_caller_; }
  // The GPU memory that it holds until kDone. See Note [Downloads].
  int64_t bytes_aside() const { return bytes_aside_; }
  // Whether plan() may run: the CPU never reads a source that a GPU is still writing.
  bool producers_done() noexcept;

  // True for one caller alone, who must see the transfer through all of its stages.
  bool claim() { return !claimed_.exchange(true); }
  bool claimed() const { return claimed_.load(); }
  // Skips the work that has not begun.
  void cancel() noexcept;
  bool failed() const { return failed_.load(); }

  // The first stage. It allocates, and starts the copies that need no staging.
  void plan(int threads) noexcept;
  size_t slices() const { return slices_; }
  // Whether each slice takes a block from the staging pool.
  bool uses_pool() { return sender_.stager().uses_pool(); }
  size_t parts(size_t slice) { return sender_.stager().parts(slice); }
  // The output tensors are made in groups. There is at least one, which may be empty.
  size_t groups() const;

  // For each slice, in this order. Threads may stage different parts at once. After a failure, a
  // slice that has not begun may be left out.
  void find_memory(size_t slice) noexcept;
  void stage(size_t slice, size_t part, Share share = {}) noexcept;
  void send(size_t slice) noexcept;

  // Threads may make different groups at once.
  void make_tensors(size_t group) noexcept;
  // Follows the last group.
  void publish_tensors() noexcept { enter(Phase::kMade); }

  // Follows all of the above.
  void finish() noexcept;

  // Runs every stage on the calling thread. Past the deadline, it pauses between two slices.
  // `helpers` are for a transfer that is_shared().
  void run_alone(Deadline deadline, GatherThreads* helpers = nullptr) noexcept;
  // True for one caller after each pause, who must call run_alone() again.
  bool resume() { return paused_.exchange(false); }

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
  Clock::duration staging_time() const { return sent_at_ - planned_at_; }

 private:
  template <typename Work>
  void attempt(Work&& work) noexcept;
  void prepare_download(int64_t room_aside);
  void fail(std::exception_ptr error) noexcept;
  void enter(Phase phase) noexcept;

  Request request_;
  Producers producers_;
  bool plans_cheaply_;
  size_t shares_;
  Way way_;
  bool needs_caller_ = false;
  int64_t bytes_aside_ = 0;
  Layout layout_;
  Results results_;
  Sender sender_;

  size_t slices_ = 0;
  size_t slices_run_alone_ = 0;
  Deadline planned_at_;
  Deadline sent_at_;
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> paused_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<Phase> phase_ = Phase::kNew;

  std::mutex producers_mutex_;
  bool producers_done_ = false;

  mutable std::mutex mutex_;
  std::condition_variable phase_changed_;
  std::exception_ptr error_;
  std::vector<c10::Storage> aside_;
};

}  // namespace mtc
