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
class Gate {
 public:
  using Pass = std::function<void(const std::shared_ptr<Transfer>&)>;
  using IsOpen = bool (*)(Transfer&);

  Gate(IsOpen is_open, Pass pass) : is_open_(is_open), pass_(std::move(pass)) {}
  // Waits until every transfer has passed.
  ~Gate();
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;

  void hold(std::shared_ptr<Transfer> transfer);

 private:
  void run();

  IsOpen is_open_;
  Pass pass_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Transfer>> held_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace mtc
