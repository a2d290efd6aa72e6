#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "device/staging_pool.h"
#include "engine/early_uploader.h"
#include "engine/flow.h"
#include "engine/gather_threads.h"
#include "engine/producer_wait.h"
#include "engine/settings.h"
#include "engine/transfer.h"

namespace mtc {

// Decides which threads run a transfer. Any thread may call any method.
class Engine {
 public:
  explicit Engine(Settings settings);

  // A cheap transfer is sent on return. Any other gets under way by itself if `background`, and
  // else in advance() at the latest.
  std::shared_ptr<Transfer> start(Request request, bool background);

  // Has the graph pin the blocks for an upload of this size, which the caller is still planning.
  void expect_upload(Device& target, int64_t bytes);

  // Starts one, whose thread ends with the engine's at the latest. Null where no thread can be had.
  std::shared_ptr<EarlyUploader> start_uploader(std::shared_ptr<SlotFile> file, Device& target,
                                                DeliveryGuess guess, size_t depth);

  // Works on the transfer, or waits, until it has reached the phase. False at the deadline.
  bool advance(const std::shared_ptr<Transfer>& transfer, Phase phase, Deadline deadline = kNever);

  // Cancels what is left, waits until no thread or GPU touches its memory, and frees its results.
  static void abandon(const std::shared_ptr<Transfer>& transfer) noexcept;
  // The same for a transfer to the host that still has its results, but leaves the wait for the GPU
  // to another thread. The GPU may then read sources that have been freed, which harms nobody.
  void drop_download(const std::shared_ptr<Transfer>& transfer) noexcept;

  // Waits for the background work. From then on, callers run their transfers themselves.
  void stop_threads();

  bool has_started_threads() const { return started_threads_.load(); }
  const Settings& settings() const { return settings_; }
  int64_t staging_bytes() const { return pool_.bytes(); }

 private:
  std::shared_ptr<Transfer> new_download(Request request);
  // Started on first use. Null once stopped, or while no thread can be had.
  std::shared_ptr<Flow> flow();
  // Null where the request has no use for one, once stopped, or while no thread can be had.
  std::shared_ptr<BlockReserve> reserve_for(const Request& request);
  // Null once stopped.
  GatherThreads* gather_threads();
  // Waits for the producers, and plans here unless another thread has. False at the deadline.
  bool launch(const std::shared_ptr<Transfer>& transfer, Deadline deadline);
  // Stages on the calling thread until the phase, the deadline, or a lull.
  void help(Transfer& transfer, Phase phase, Deadline deadline);

  Settings settings_;
  StagingPool pool_;
  GatherThreads gather_threads_;
  std::mutex mutex_;
  std::shared_ptr<Flow> flow_;
  std::unique_ptr<ProducerWait> dropped_;
  std::vector<std::weak_ptr<EarlyUploader>> uploaders_;
  std::vector<std::shared_ptr<BlockReserve>> reserves_;
  bool stopped_ = false;
  std::atomic<bool> started_threads_ = false;

  std::mutex aside_mutex_;
  std::vector<std::weak_ptr<Transfer>> set_aside_;
};

}  // namespace mtc
