#include "engine/engine.h"

#include <algorithm>
#include <system_error>

#include "plan/limits.h"

namespace mtc {
namespace {

void cancel_and_send(Transfer& transfer) noexcept {
  transfer.cancel();
  if (transfer.claim() || transfer.resume()) {
    transfer.run_alone(kNever);
  }
  transfer.await(Phase::kSent, kNever);
}

}  // namespace

Engine::Engine(Settings settings)
    : settings_(settings),
      pool_(settings.staging_cap_bytes),
      gather_threads_(settings.threads - 1),
      dropped_(std::make_unique<ProducerWait>(
          [](Transfer& transfer) { return transfer.reached(Phase::kDone); },
          [](const std::shared_ptr<Transfer>& transfer) { transfer->take_results(); })) {}

std::shared_ptr<Flow> Engine::flow() {
  const std::scoped_lock lock(mutex_);
  if (!flow_ && !stopped_) {
    started_threads_.store(true);
    try {
      flow_ = std::make_shared<Flow>(settings_.threads, pool_.most_to_fill());
    } catch (const std::system_error&) {
      return nullptr;
    }
  }
  return flow_;
}

GatherThreads* Engine::gather_threads() {
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return nullptr;
  }
  started_threads_.store(true);
  return &gather_threads_;
}

std::shared_ptr<BlockReserve> Engine::reserve_for(const Request& request) {
  const auto& [device, stream] = request.target;
  const bool is_default_stream = stream.id() == 0;
  if (!request.options.independent || device->is_host() || !is_default_stream ||
      request.leaves.size() < BlockReserve::kFewestBlocks || request.file) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<BlockReserve>& reserve : reserves_) {
    if (reserve->pool().device == device) {
      return reserve;
    }
  }
  try {
    return stopped_ ? nullptr
                    : reserves_.emplace_back(std::make_shared<BlockReserve>(request.target));
  } catch (const std::system_error&) {
    return nullptr;
  }
}

std::shared_ptr<Transfer> Engine::new_download(Request request) {
  const std::scoped_lock lock(aside_mutex_);
  int64_t room = kMaxBytesSetAside;
  std::erase_if(set_aside_, [&](const std::weak_ptr<Transfer>& earlier) {
    const std::shared_ptr<Transfer> holder = earlier.lock();
    const bool over = !holder || holder->reached(Phase::kDone);
    room -= over ? 0 : holder->bytes_aside();
    return over;
  });
  auto transfer = std::make_shared<Transfer>(std::move(request), pool_, room);
  if (transfer->bytes_aside() > 0) {
    set_aside_.push_back(transfer);
  }
  return transfer;
}

std::shared_ptr<Transfer> Engine::start(Request request, bool background) {
  request.reserve = reserve_for(request);
  auto transfer = request.downloads() ? new_download(std::move(request))
                                      : std::make_shared<Transfer>(std::move(request), pool_, 0);
  if (!background && !transfer->cheap() && !transfer->needs_caller()) {
    return transfer;
  }
  const bool plans_here = transfer->plans_cheaply() || transfer->needs_caller();
  if (const std::shared_ptr<Flow> graph = plans_here ? nullptr : flow()) {
    graph->run(transfer);
  } else {
    launch(transfer, kNever);
  }
  return transfer;
}

void Engine::expect_upload(Device& target, int64_t bytes) {
  const size_t slices = bytes / pool_.block_bytes();
  if (const std::shared_ptr<Flow> graph = pool_.missing(slices) > 0 ? flow() : nullptr) {
    graph->run_aside([this, &target, slices] {
      try {
        pool_.reserve(target, slices);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the upload meets it too.
      }
    });
  }
}

std::shared_ptr<EarlyUploader> Engine::start_uploader(std::shared_ptr<SlotFile> file,
                                                      Device& target, DeliveryGuess guess,
                                                      size_t depth) {
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return nullptr;
  }
  std::erase_if(uploaders_,
                [](const std::weak_ptr<EarlyUploader>& each) { return each.expired(); });
  try {
    auto uploader =
        std::make_shared<EarlyUploader>(std::move(file), target, std::move(guess), depth);
    uploaders_.push_back(uploader);
    return uploader;
  } catch (const std::system_error&) {
    return nullptr;
  }
}

bool Engine::launch(const std::shared_ptr<Transfer>& transfer, Deadline deadline) {
  for (Backoff backoff; !transfer->producers_done();) {
    if (!backoff.pause(deadline)) {
      return false;
    }
  }
  const std::shared_ptr<Flow> graph = transfer->cheap() ? nullptr : flow();
  if (!transfer->claim()) {
    return true;
  }
  if (graph) {
    graph->plan_here(transfer);
  } else {
    transfer->run_alone(deadline, transfer->is_shared() ? gather_threads() : nullptr);
  }
  return true;
}

// Where CPUs are few, the scheduler is slow to give our threads the CPU of a caller that only
// waits.
void Engine::help(Transfer& transfer, Phase phase, Deadline deadline) {
  // The graph's next part, or its last stage, mostly comes sooner than a sleeper would wake.
  constexpr auto kSpin = std::chrono::microseconds(500);
  const std::shared_ptr<Flow> graph = transfer.reached(phase) ? nullptr : flow();
  if (!graph) {
    return;
  }
  Deadline idle_since = Clock::now();
  for (Backoff backoff; !transfer.reached(phase) && idle_since < deadline;) {
    if (graph->help()) {
      idle_since = Clock::now();
      backoff = Backoff();
    } else if (!backoff.pause(std::min(deadline, idle_since + kSpin))) {
      return;
    }
  }
}

bool Engine::advance(const std::shared_ptr<Transfer>& transfer, Phase phase, Deadline deadline) {
  if (transfer->resume()) {
    transfer->run_alone(deadline);
  } else if (!transfer->claimed() && !launch(transfer, deadline)) {
    return false;
  }
  help(*transfer, std::min(phase, Phase::kSent), deadline);
  return transfer->await(phase, deadline);
}

void Engine::abandon(const std::shared_ptr<Transfer>& transfer) noexcept {
  cancel_and_send(*transfer);
  transfer->await(Phase::kDone, kNever);
  transfer->take_results();
}

void Engine::drop_download(const std::shared_ptr<Transfer>& transfer) noexcept {
  cancel_and_send(*transfer);
  try {
    const std::scoped_lock lock(mutex_);
    if (dropped_ && !transfer->reached(Phase::kDone)) {
      dropped_->hold(transfer);
      return;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): with no thread, we wait here.
  }
  abandon(transfer);
}

void Engine::stop_threads() {
  std::shared_ptr<Flow> graph;
  std::unique_ptr<ProducerWait> dropped;
  std::vector<std::weak_ptr<EarlyUploader>> uploaders;
  std::vector<std::shared_ptr<BlockReserve>> reserves;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    graph.swap(flow_);
    dropped.swap(dropped_);
    uploaders.swap(uploaders_);
    reserves.swap(reserves_);
  }
  std::ranges::for_each(reserves, &BlockReserve::stop);
  for (const std::weak_ptr<EarlyUploader>& each : uploaders) {
    if (const std::shared_ptr<EarlyUploader> uploader = each.lock()) {
      uploader->stop();
    }
  }
  // The last reference waits for the graph, and it must be this one.
  for (Backoff backoff; graph.use_count() > 1; backoff.pause()) {
  }
}

}  // namespace mtc
