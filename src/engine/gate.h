#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/transfer.h"

namespace mtc {

// Holds transfers until the GPU work that they depend on has finished. It waits on a thread of its
// own, started on first use, because a node that blocks would starve the flow graph.
class Gate {
 public:
  using Pass = std::function<void(const std::shared_ptr<Transfer>&)>;

  explicit Gate(Pass pass) : pass_(std::move(pass)) {}
  // Waits until every transfer has passed.
  ~Gate();
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;

  void hold(std::shared_ptr<Transfer> transfer);

 private:
  void run();

  Pass pass_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Transfer>> held_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace mtc
