#include "python/totals.h"

#include <stdexcept>
#include <tuple>

#include "python/runtime.h"

namespace mtc {

StreamWaits::~StreamWaits() {
  forget_if_inherited();
}

// A forked child must not call CUDA, nor take a lock that the parent's threads may have held.
void StreamWaits::forget_if_inherited() {
  if (generation_ == process_generation()) {
    return;
  }
  for (StopwatchPtr& wait : pending_) {
    std::ignore = wait.release();
  }
  pending_.clear();
  generation_ = process_generation();
}

void StreamWaits::add(StopwatchPtr wait) {
  seconds();
  pending_.push_back(std::move(wait));
}

double StreamWaits::seconds() {
  forget_if_inherited();
  try {
    for (; !pending_.empty(); pending_.pop_front()) {
      const std::optional<double> waited = pending_.front()->seconds();
      if (!waited) {
        break;
      }
      seconds_ += *waited;
    }
  } catch (const std::runtime_error&) {
    pending_.clear();  // The GPU has failed, which the next copy reports.
  }
  return seconds_;
}

}  // namespace mtc
