#pragma once

#include <cstddef>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/early_upload.h"
#include "sources/delivery_guess.h"

namespace mtc {

// A thread that uploads the batches which a DataLoader will probably deliver next, as its workers
// finish them. It knows nothing of the loader but the slots. See Note [Early uploads].
// Any thread may call any method.
class EarlyUploader {
 public:
  // It is ready once the copies are queued, and holds null if they could not be.
  using Claim = std::future<std::shared_ptr<EarlyUpload>>;

  // It keeps at most `depth` uploads. Throws std::system_error if no thread can be had.
  EarlyUploader(std::shared_ptr<SlotFile> file, Device& target, DeliveryGuess guess, size_t depth);
  ~EarlyUploader() { stop(); }
  EarlyUploader(const EarlyUploader&) = delete;
  EarlyUploader& operator=(const EarlyUploader&) = delete;

  // The loader has delivered this batch. The result is not valid() if its upload had not begun.
  // No other upload begins before resume(), so the batch's own work is first in the lane.
  Claim claim(const FinishedBatch& batch);
  void resume();
  // Ends the thread, and drops the uploads that nobody has claimed.
  void stop();

  const std::shared_ptr<SlotFile>& file() const { return file_; }
  // How many uploads have begun and wait for their claim.
  size_t size();

 private:
  struct Unclaimed {
    uint64_t number;
    Claim claim;
  };
  struct Task {
    FinishedBatch batch;
    std::promise<std::shared_ptr<EarlyUpload>> result;
    // A wrong guess, which has to make room.
    Claim evicted;
  };

  void run();
  // Needs the lock.
  std::optional<Task> next_task();
  std::shared_ptr<EarlyUpload> try_upload(const FinishedBatch& batch);

  std::shared_ptr<SlotFile> file_;
  Device* target_;
  size_t depth_;
  std::mutex mutex_;
  DeliveryGuess guess_;
  std::vector<Unclaimed> unclaimed_;
  bool paused_ = true;
  bool stopping_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace mtc
