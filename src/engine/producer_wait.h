#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/transfer.h"

namespace mtc {

// Holds transfers until some work on a GPU has finished. It waits on a thread of its own, started
// on first use, because neither a node of the flow graph nor a caller may block for that.
class ProducerWait {
 public:
  using Pass = std::function<void(const std::shared_ptr<Transfer>&)>;
  using IsDone = bool (*)(Transfer&);

  ProducerWait(IsDone is_done, Pass pass) : is_done_(is_done), pass_(std::move(pass)) {}
  // Waits until every transfer has passed.
  ~ProducerWait();
  ProducerWait(const ProducerWait&) = delete;
  ProducerWait& operator=(const ProducerWait&) = delete;

  void hold(std::shared_ptr<Transfer> transfer);

 private:
  void run();

  IsDone is_done_;
  Pass pass_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Transfer>> held_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace mtc
