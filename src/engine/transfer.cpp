#include "engine/transfer.h"

#include <algorithm>
#include <stdexcept>

#include "device/trace.h"
#include "plan/limits.h"

namespace mtc {
namespace {

constexpr size_t kTensorsPerStep = 1024;
constexpr int64_t kCheapBytes = kMiB;

// The bytes that the CPU copies, or has to find fresh memory for.
int64_t handled_bytes(const Request& request) {
  const bool uploads = !request.target.device->is_host();
  int64_t bytes = 0;
  for (const Leaf& leaf : request.leaves) {
    const bool in_place =
        uploads && leaf.flat && leaf.origin != Origin::kHost && leaf.origin != Origin::kFile;
    bytes += in_place ? 0 : leaf.bytes;
  }
  return bytes;
}

bool is_cheap_to_open(const Request& request) {
  constexpr int64_t kMaxSeparateBuffers = 64;
  const auto separate = [](const Leaf& leaf) { return !leaf.packed; };
  if (request.leaves.size() > kTensorsPerStep ||
      std::ranges::count_if(request.leaves, separate) > kMaxSeparateBuffers) {
    return false;
  }
  // Pinning results takes long, and so does a direct copy from or to pageable memory.
  const bool quick = !request.target.device->is_host() && request.options.pinned_staging;
  return quick || handled_bytes(request) <= kCheapBytes;
}

}  // namespace

Transfer::Transfer(Request request, StagingPool& pool)
    : request_(std::move(request)),
      producers_(request_),
      opens_cheaply_(!producers_.gates_host() && is_cheap_to_open(request_)),
      cheap_(opens_cheaply_ && handled_bytes(request_) <= kCheapBytes),
      sender_(request_, layout_, pool, cheap_) {
  // Only the caller's own thread can be sure that its stream is not being captured.
  request_.prefer_callers_pool &= opens_cheaply_ || request_.file != nullptr;
}

template <typename Work>
void Transfer::attempt(Work&& work) noexcept {
  try {
    if (!failed_.load()) {
      std::forward<Work>(work)();
    }
  } catch (...) {
    fail(std::current_exception());
  }
}

void Transfer::fail(std::exception_ptr error) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!error_) {
    error_ = std::move(error);
  }
  failed_.store(true);
}

void Transfer::cancel() noexcept {
  if (!reached(Phase::kSent)) {
    attempt([] { throw std::runtime_error("the copy was cancelled"); });
  }
}

std::exception_ptr Transfer::error() const {
  const std::scoped_lock lock(mutex_);
  return error_;
}

bool Transfer::gate_open() noexcept {
  bool waiting = false;
  attempt([&] { waiting = producers_.gates_host() && !producers_.finished(); });
  return !waiting;
}

size_t Transfer::open() noexcept {
  if (claimed_.exchange(true)) {
    return 0;
  }
  opened_at_ = Clock::now();
  attempt([&] {
    const TraceRange range("mtc_loader::plan");
    const auto visit = request_.target.device->visit();
    layout_ = Layout(request_.leaves, request_.options);
    results_ = Results(request_, layout_);
    sender_.begin(producers_, results_);
    staging_steps_ = sender_.steps();
    tensor_steps_ = (request_.leaves.size() + kTensorsPerStep - 1) / kTensorsPerStep;
  });
  const size_t steps = staging_steps_ + tensor_steps_;
  steps_left_.store(steps);
  tensor_steps_left_.store(tensor_steps_);
  if (steps == 0) {
    finish();
  } else {
    enter(Phase::kOpen);
  }
  return steps;
}

bool Transfer::step() noexcept {
  if (phase_.load() < Phase::kOpen) {
    return false;
  }
  const size_t steps = staging_steps_ + tensor_steps_;
  size_t step = next_step_.fetch_add(1);
  if (step >= steps) {
    return false;
  }
  // A lone thread sends first, and makes the tensors while the bytes travel. With many, the tensors
  // come first, so that the caller rebuilds its structure while the others stage.
  if (cheap_) {
    step = (step + tensor_steps_) % steps;
  }
  if (step < tensor_steps_) {
    attempt([&] {
      const TraceRange range("mtc_loader::make_tensors");
      const size_t begin = step * kTensorsPerStep;
      results_.make_tensors(request_, layout_, begin,
                            std::min(begin + kTensorsPerStep, request_.leaves.size()));
    });
    if (tensor_steps_left_.fetch_sub(1) == 1) {
      enter(Phase::kMade);
    }
  } else {
    attempt([&] {
      const TraceRange range("mtc_loader::stage");
      const auto visit = request_.target.device->visit();
      sender_.step(step - tensor_steps_);
    });
  }
  if (steps_left_.fetch_sub(1) == 1) {
    finish();
  }
  return true;
}

void Transfer::finish() noexcept {
  attempt([&] { sender_.scatter(); });
  try {
    sender_.finish();
  } catch (...) {
    fail(std::current_exception());
  }
  sent_at_ = Clock::now();
  enter(Phase::kSent);
}

void Transfer::enter(Phase phase) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    phase_.store(std::max(phase, phase_.load()));
  }
  phase_changed_.notify_all();
}

bool Transfer::reached(Phase phase) noexcept {
  if (phase == Phase::kDone && phase_.load() == Phase::kSent) {
    try {
      if (!sender_.done()) {
        return false;
      }
    } catch (...) {
      fail(std::current_exception());
      sender_.drain();
    }
    enter(Phase::kDone);
  }
  return phase_.load() >= phase;
}

bool Transfer::await(Phase phase, Deadline deadline) noexcept {
  // Another thread's last step mostly ends sooner than a sleeper would wake.
  constexpr auto kSpin = std::chrono::microseconds(500);
  const Phase by_threads = std::min(phase, Phase::kSent);
  if (!reached(by_threads)) {
    const Deadline spin_until = std::min(deadline, Clock::now() + kSpin);
    for (Backoff backoff; !reached(by_threads) && backoff.pause(spin_until);) {
    }
    std::unique_lock lock(mutex_);
    if (!phase_changed_.wait_until(lock, deadline, [&] { return phase_.load() >= by_threads; })) {
      return false;
    }
  }
  for (Backoff backoff; !reached(phase);) {
    if (!backoff.pause(deadline)) {
      return false;
    }
  }
  return true;
}

bool Transfer::reads_sources() noexcept {
  return !reached(Phase::kSent) || (sender_.reads_in_place() && !reached(Phase::kDone));
}

}  // namespace mtc
