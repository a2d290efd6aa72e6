#include "engine/producer_wait.h"

#include <pthread.h>

namespace mtc {

ProducerWait::~ProducerWait() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void ProducerWait::hold(std::shared_ptr<Transfer> transfer) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) {
    thread_ = std::thread([this] { run(); });
  }
  held_.push_back(std::move(transfer));
  changed_.notify_one();
}

void ProducerWait::run() {
  pthread_setname_np(pthread_self(), "mtc_gate");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !held_.empty(); });
    if (held_.empty()) {
      return;
    }
    for (Backoff backoff(Clock::duration::zero()); !held_.empty();) {
      std::erase_if(held_, [&](const std::shared_ptr<Transfer>& transfer) {
        const bool is_done = is_done_(*transfer);
        if (is_done) {
          pass_(transfer);
        }
        return is_done;
      });
      lock.unlock();
      backoff.pause();
      lock.lock();
    }
  }
}

}  // namespace mtc
