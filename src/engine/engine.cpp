#include "engine/engine.h"

#include <algorithm>
#include <system_error>

namespace mtc {

Engine::Engine(Settings settings) : settings_(settings), pool_(settings.staging_cap_bytes) {}

std::shared_ptr<Flow> Engine::flow() {
  const std::scoped_lock lock(mutex_);
  if (!flow_ && !stopped_) {
    started_threads_.store(true);
    try {
      flow_ = std::make_shared<Flow>(settings_.threads);
    } catch (const std::system_error&) {
      return nullptr;
    }
  }
  return flow_;
}

std::shared_ptr<Transfer> Engine::start(Request request, bool background) {
  auto transfer = std::make_shared<Transfer>(std::move(request), pool_);
  if (!transfer->cheap()) {
    if (!background) {
      return transfer;
    }
    if (const std::shared_ptr<Flow> threads = flow()) {
      if (transfer->opens_cheaply()) {
        threads->help(transfer, transfer->open());
      } else {
        threads->run(transfer);
      }
      return transfer;
    }
  }
  advance(transfer, Phase::kSent);
  return transfer;
}

bool Engine::advance(const std::shared_ptr<Transfer>& transfer, Phase phase, Deadline deadline) {
  if (!transfer->reached(Phase::kOpen)) {
    for (Backoff backoff; !transfer->gate_open();) {
      if (!backoff.pause(deadline)) {
        return false;
      }
    }
    const size_t steps = transfer->open();
    if (steps > 0 && !transfer->cheap()) {
      if (const std::shared_ptr<Flow> threads = flow()) {
        threads->help(transfer, steps);
      }
    }
    if (!transfer->await(Phase::kOpen, deadline)) {
      return false;
    }
  }
  while (!transfer->reached(std::min(phase, Phase::kSent)) && transfer->step()) {
    if (deadline != kNever && Clock::now() >= deadline) {
      break;
    }
  }
  return transfer->await(phase, deadline);
}

void Engine::abandon(const std::shared_ptr<Transfer>& transfer) noexcept {
  transfer->cancel();
  transfer->open();
  transfer->await(Phase::kOpen, kNever);
  while (transfer->step()) {
  }
  transfer->await(Phase::kDone, kNever);
  transfer->take_results();
}

void Engine::stop_threads() {
  std::shared_ptr<Flow> last_reference;
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  last_reference.swap(flow_);
}

}  // namespace mtc
