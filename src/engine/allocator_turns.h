#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <chrono>

#include "device/backoff.h"

namespace mtc {

// Keeps the reserve's thread and its callers out of each other's way. The allocator has one lock,
// and a thread that finds it held goes to sleep. Freeing a batch beside a refill takes four times
// as long as freeing it alone. So the thread stands back while a caller allocates or frees, and
// callers wait only where it has fallen behind them.
//
// This decides speed alone. A caller's waits have deadlines and take no lock, so it may hold the
// GIL or be a forked child.
class AllocatorTurns {
 public:
  // While one lives, the thread leaves the allocator alone. `turns` may be null.
  class Precedence {
   public:
    explicit Precedence(AllocatorTurns* turns) : turns_(turns) {
      if (turns_ != nullptr) {
        ++turns_->precedences_;
        turns_->await_threads_call();
      }
    }
    ~Precedence() {
      if (turns_ != nullptr) {
        --turns_->precedences_;
      }
    }
    Precedence(const Precedence&) = delete;
    Precedence& operator=(const Precedence&) = delete;

   private:
    AllocatorTurns* turns_;
  };

  // A batch ends tensor by tensor, so the thread stands back until this is no longer called.
  void before_free() noexcept {
    wait_while_held();
    if (!has_freed_.load(std::memory_order_relaxed)) {
      has_freed_.store(true);
      await_threads_call();
    }
  }

  // Has callers wait for the thread. The deadline only guards against its stall.
  void hold_callers(Deadline until) { held_until_.store(until, std::memory_order_relaxed); }
  void release_callers() { hold_callers(Deadline()); }
  void wait_while_held() const noexcept {
    for (Backoff backoff;;) {
      const Deadline until = held_until_.load(std::memory_order_relaxed);
      if (until == Deadline() || !backoff.pause(until)) {
        return;
      }
    }
  }

  // For the thread. Calls the allocator once no caller does.
  template <typename Call>
  void in_turn(Call call) {
    const auto leave = c10::make_scope_exit([&] { is_in_allocator_.store(false); });
    const auto is_callers_turn = [&] { return precedences_.load() > 0 || has_freed_.load(); };
    for (is_in_allocator_.store(true); is_callers_turn(); is_in_allocator_.store(true)) {
      is_in_allocator_.store(false);
      for (Backoff backoff; is_callers_turn();) {
        const Deadline quiet = Clock::now() + kLongestCall;
        for (const bool waits = has_freed_.exchange(false); backoff.pause(quiet) && waits;) {
        }
      }
    }
    call();
  }

 private:
  // A call of the allocator that takes longer is in the driver, or has lost its CPU.
  static constexpr auto kLongestCall = std::chrono::microseconds(20);

  void await_threads_call() const noexcept {
    const Deadline enough = Clock::now() + kLongestCall;
    while (is_in_allocator_.load() && Clock::now() < enough) {
    }
  }

  std::atomic<int> precedences_ = 0;
  std::atomic<bool> has_freed_ = false;
  std::atomic<bool> is_in_allocator_ = false;
  std::atomic<Deadline> held_until_;
};

}  // namespace mtc
