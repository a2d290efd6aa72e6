#include "engine/gather_threads.h"

#include <pthread.h>

#include <exception>

#include "device/backoff.h"
#include "engine/cpus.h"

namespace mtc {
namespace {

// Batches are pulled several in a row, less than this far apart.
constexpr auto kLinger = std::chrono::microseconds(100);

}  // namespace

GatherThreads::~GatherThreads() {
  closing_ = true;
  ++calls_;
  calls_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void GatherThreads::run(size_t shares, c10::function_ref<void(size_t)> work) noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    for (size_t share = 0; share < shares; ++share) {
      work(share);
    }
    return;
  }
  start_threads();
  work_ = work;
  unfinished_ = shares;
  unclaimed_ = shares;
  ++calls_;
  calls_.notify_all();
  while (take_share()) {
  }
  for (Backoff backoff; unfinished_ > 0; backoff.pause()) {
  }
}

void GatherThreads::start_threads() noexcept {
  try {
    for (; to_start_ > 0; --to_start_) {
      threads_.emplace_back([this, cpus = Cpus::of_process()] {
        pthread_setname_np(pthread_self(), "mtc_gather");
        cpus.bind(0);
        serve();
      });
    }
  } catch (const std::exception&) {
    to_start_ = 0;  // Those that have started will do.
  }
}

void GatherThreads::serve() {
  for (uint32_t seen = calls_; !closing_; seen = calls_) {
    while (take_share()) {
    }
    const Deadline bedtime = Clock::now() + kLinger;
    for (Backoff backoff; calls_ == seen && backoff.pause(bedtime);) {
    }
    calls_.wait(seen);
  }
}

bool GatherThreads::take_share() {
  for (size_t left = unclaimed_; left > 0;) {
    if (unclaimed_.compare_exchange_weak(left, left - 1)) {
      work_(left - 1);
      --unfinished_;
      return true;
    }
  }
  return false;
}

}  // namespace mtc
