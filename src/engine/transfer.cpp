#include "engine/transfer.h"

#include <algorithm>
#include <stdexcept>

#include "device/trace.h"
#include "engine/set_aside.h"
#include "plan/limits.h"

namespace mtc {
namespace {

constexpr size_t kTensorsPerGroup = 1024;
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

bool is_cheap_to_plan(const Request& request) {
  constexpr int64_t kMaxSeparateBuffers = 64;
  const auto separate = [](const Leaf& leaf) { return !leaf.packed; };
  if (request.leaves.size() > kTensorsPerGroup ||
      std::ranges::count_if(request.leaves, separate) > kMaxSeparateBuffers) {
    return false;
  }
  // Pinning results takes long, and so does a direct copy from or to pageable memory.
  const bool quick = !request.target.device->is_host() && request.options.pinned_staging;
  return quick || handled_bytes(request) <= kCheapBytes;
}

// A share has a piece of every column. See Note [Shared gathers].
size_t shares_for(const Request& request) {
  constexpr int64_t kBytesLikeOneMiss = 512;
  constexpr int64_t kShareBytes = 64 * kKiB;
  int64_t rows = 0;
  for (const Leaf& leaf : request.leaves) {
    if (leaf.rows != nullptr) {
      rows += request.leaves.sizes(leaf)[0];
    } else if (!request.in_callers_stream) {
      return 1;
    }
  }
  const int64_t bytes = handled_bytes(request);
  const int64_t work = bytes + (rows * kBytesLikeOneMiss);
  const bool pays = work > kCheapBytes && bytes <= kMaxBriefGatherBytes;
  return pays ? work / kShareBytes : 1;
}

Way way_for(const Request& request, bool plans_cheaply, size_t shares) {
  if (shares > 1) {
    return Way::kShared;
  }
  return plans_cheaply && handled_bytes(request) <= kCheapBytes ? Way::kAlone : Way::kGraph;
}

bool packing_gains_nothing(const Request& request) {
  // So few leaves are copied sooner one by one, or joined, than a kernel could scatter them.
  constexpr size_t kFewLeaves = 4;
  const auto in_block = [](const Leaf& leaf) { return leaf.origin == Origin::kBlock; };
  return request.target.device->is_host() || request.in_callers_stream ||
         (request.leaves.size() <= kFewLeaves && std::ranges::none_of(request.leaves, in_block));
}

// The caller's stream serves only where staging is all that has to be done.
const Request& settled_for(Request& request, Way way) {
  const auto staged = [](const Leaf& leaf) { return leaf.origin == Origin::kHost; };
  request.in_callers_stream =
      request.in_callers_stream && way != Way::kGraph && request.options.pinned_staging &&
      request.device_work.empty() && !request.output_memory &&
      request.target.device->kernels_read_staging() && std::ranges::all_of(request.leaves, staged);
  if (packing_gains_nothing(request)) {
    request.separation = Separation::kInLayout;
  }
  return request;
}

// A copy to pageable memory holds its thread until the work before it is done.
bool would_wait_for_gpu(const Request& request) {
  const auto busy = [](const DeviceStream& gpu) { return !gpu.device->is_idle(gpu.stream); };
  return !request.options.pinned_staging && request.downloads() &&
         std::ranges::any_of(request.gpus, busy);
}

}  // namespace

Transfer::Transfer(Request request, StagingPool& pool, int64_t room_aside)
    : request_(std::move(request)),
      producers_(request_),
      plans_cheaply_(!producers_.blocks_host() && is_cheap_to_plan(request_) &&
                     !would_wait_for_gpu(request_)),
      shares_(plans_cheaply_ ? shares_for(request_) : 1),
      way_(way_for(request_, plans_cheaply_, shares_)),
      sender_(settled_for(request_, way_), layout_, pool, way_) {
  // Only the caller's own thread can be sure that its stream is not being captured.
  request_.prefer_callers_pool &= plans_cheaply_ || request_.file != nullptr;
  if (request_.downloads()) {
    prepare_download(room_aside);
  }
}

void Transfer::prepare_download(int64_t room_aside) {
  // A small download takes no longer than setting it aside would.
  const int64_t bytes = plans_cheaply_ ? 0 : bytes_to_set_aside(request_);
  if (bytes > 0 && bytes <= room_aside) {
    aside_ = set_aside(request_);
  }
  needs_caller_ = aside_.empty();
  if (!needs_caller_) {
    bytes_aside_ = bytes;
    producers_.follow_set_aside(request_);
  }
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

bool Transfer::producers_done() noexcept {
  if (!producers_.blocks_host()) {
    return true;
  }
  // The caller and the graph both ask. A query of one must not fail after the other has gone on.
  const std::scoped_lock lock(producers_mutex_);
  if (!producers_done_) {
    attempt([&] { producers_done_ = producers_.finished(); });
  }
  return producers_done_ || failed();
}

void Transfer::plan(int threads) noexcept {
  planned_at_ = Clock::now();
  attempt([&] {
    const TraceRange range("mtc_loader::plan");
    const auto visit = request_.target.device->visit();
    layout_ = Layout(request_.leaves, request_.options,
                     request_.options.independent && request_.separation == Separation::kInLayout);
    results_ = Results(request_, layout_);
    sender_.begin(producers_, results_, threads);
    slices_ = sender_.stager().slices();
  });
}

size_t Transfer::groups() const {
  return std::max<size_t>((request_.leaves.size() + kTensorsPerGroup - 1) / kTensorsPerGroup, 1);
}

void Transfer::find_memory(size_t slice) noexcept {
  attempt([&] { sender_.stager().find_memory(slice); });
}

void Transfer::stage(size_t slice, size_t part, Share share) noexcept {
  attempt([&] {
    const TraceRange range("mtc_loader::stage");
    sender_.stager().fill(slice, part, share);
  });
}

void Transfer::send(size_t slice) noexcept {
  std::unique_ptr<Device::Visit> visit;
  attempt([&] {
    visit = request_.target.device->visit();
    sender_.stager().send(slice);
  });
  sender_.stager().release(slice);
}

void Transfer::make_tensors(size_t group) noexcept {
  attempt([&] {
    const TraceRange range("mtc_loader::make_tensors");
    const size_t begin = group * kTensorsPerGroup;
    results_.make_tensors(request_, layout_, begin,
                          std::min(begin + kTensorsPerGroup, request_.leaves.size()));
  });
}

// The bus works on each part while the next is staged, and on the last while the tensors are made.
void Transfer::run_alone(Deadline deadline, GatherThreads* helpers) noexcept {
  std::unique_ptr<Device::Visit> visit;
  attempt([&] { visit = request_.target.device->visit(); });
  if (slices_run_alone_ == 0) {
    plan(1);
  }
  while (slices_run_alone_ < slices()) {
    const size_t slice = slices_run_alone_++;
    find_memory(slice);
    for (size_t part = 0; part < parts(slice); ++part) {
      if (helpers != nullptr) {
        helpers->run(shares_,
                     [&](size_t share) { stage(slice, part, {.index = share, .count = shares_}); });
      } else {
        stage(slice, part);
      }
      attempt([&] { sender_.stager().send_through(slice, part); });
    }
    send(slice);
    if (slices_run_alone_ < slices() && Clock::now() >= deadline) {
      paused_.store(true);
      return;
    }
  }
  for (size_t group = 0; group < groups(); ++group) {
    make_tensors(group);
  }
  finish();
}

void Transfer::finish() noexcept {
  attempt([&] { sender_.work_on_device(producers_); });
  try {
    sender_.finish();
  } catch (...) {
    fail(std::current_exception());
  }
  sent_at_ = Clock::now();
  if (request_.on_staged && !cheap()) {
    request_.on_staged();
  }
  enter(Phase::kSent);
}

void Transfer::enter(Phase phase) noexcept {
  std::vector<c10::Storage> unused;
  {
    const std::scoped_lock lock(mutex_);
    if (phase == Phase::kDone) {
      unused.swap(aside_);
    }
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
  const Phase by_threads = std::min(phase, Phase::kSent);
  if (!reached(by_threads)) {
    std::unique_lock lock(mutex_);
    const auto arrived = [&] { return phase_.load() >= by_threads; };
    if (deadline == kNever) {
      // Built for glibc before 2.30, wait_until overflows on kNever, and spins holding the lock.
      phase_changed_.wait(lock, arrived);
    } else if (!phase_changed_.wait_until(lock, deadline, arrived)) {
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
