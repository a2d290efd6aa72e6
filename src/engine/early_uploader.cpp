#include "engine/early_uploader.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "engine/cpus.h"

namespace mtc {

EarlyUploader::EarlyUploader(std::shared_ptr<SlotFile> file, Device& target, DeliveryGuess guess,
                             size_t depth)
    : file_(std::move(file)),
      target_(&target),
      depth_(depth),
      guess_(std::move(guess)),
      thread_([this, cpus = Cpus::of_process()] {
        pthread_setname_np(pthread_self(), "mtc_uploader");
        cpus.bind(0);
        run();
      }) {}

EarlyUploader::Claim EarlyUploader::claim(const FinishedBatch& batch) {
  const std::scoped_lock lock(mutex_);
  paused_ = true;
  guess_.note_delivery(batch);
  const auto found = std::ranges::find(unclaimed_, batch.number, &Unclaimed::number);
  if (found == unclaimed_.end()) {
    return {};
  }
  Claim claim = std::move(found->claim);
  unclaimed_.erase(found);
  return claim;
}

void EarlyUploader::resume() {
  {
    const std::scoped_lock lock(mutex_);
    paused_ = false;
  }
  file_->announce();
}

void EarlyUploader::stop() {
  std::vector<Unclaimed> dropped;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    dropped.swap(unclaimed_);
  }
  std::call_once(joined_, [&] {
    file_->announce();
    thread_.join();
  });
}

size_t EarlyUploader::size() {
  const std::scoped_lock lock(mutex_);
  return unclaimed_.size();
}

void EarlyUploader::run() {
  while (true) {
    const uint32_t seen = file_->announcements();
    std::unique_lock lock(mutex_);
    if (stopping_) {
      return;
    }
    std::optional<Task> task = paused_ ? std::nullopt : next_task();
    lock.unlock();
    if (task) {
      task->evicted = {};
      task->result.set_value(try_upload(task->batch));
    } else {
      file_->await_announcement(seen);
    }
  }
}

std::optional<EarlyUploader::Task> EarlyUploader::next_task() {
  const std::vector<FinishedBatch> upcoming = guess_.upcoming(file_->finished(), depth_);
  const auto batch = std::ranges::find_if(upcoming, [&](const FinishedBatch& each) {
    return std::ranges::count(unclaimed_, each.number, &Unclaimed::number) == 0;
  });
  if (batch == upcoming.end()) {
    return std::nullopt;
  }
  Task task{.batch = *batch, .result = {}, .evicted = {}};
  if (unclaimed_.size() == depth_) {
    // One of the upcoming batches is missing here, so one of these is not upcoming.
    const auto wrong = std::ranges::find_if(unclaimed_, [&](const Unclaimed& each) {
      return std::ranges::count(upcoming, each.number, &FinishedBatch::number) == 0;
    });
    task.evicted = std::move(wrong->claim);
    unclaimed_.erase(wrong);
  }
  unclaimed_.push_back({.number = batch->number, .claim = task.result.get_future()});
  return task;
}

std::shared_ptr<EarlyUpload> EarlyUploader::try_upload(const FinishedBatch& batch) {
  try {
    std::unique_ptr<SlotLease> lease = file_->lease(batch);
    return lease ? std::make_shared<EarlyUpload>(std::move(lease), *target_) : nullptr;
  } catch (const std::exception&) {
    return nullptr;  // The batch's own transfer meets the same error in its place, or none.
  }
}

}  // namespace mtc
