#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "engine/transfer.h"

namespace mtc {

// The oneTBB flow graph that runs large transfers. All of them share its nodes.
//
//   wait -> plan -> split -> route -> limiter -> take memory -> stage -> send -> join -> finish
//                     '-----> make tensors --------------------------------------^
//
// `send` frees a place in the limiter, and hands `route` the transfer's next slice. No node throws
// or takes the GIL. One exception would cancel the whole graph, so errors travel in the transfer.
class Flow {
 public:
  // `most_to_fill` is the limiter's threshold. Throws std::system_error if no thread can start.
  Flow(int threads, size_t most_to_fill);
  // Waits until every transfer is sent.
  ~Flow();
  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;

  // The graph claims the transfer once its producers are done, unless a caller has by then.
  void run(const std::shared_ptr<Transfer>& transfer) noexcept;
  // For a transfer that the caller has claimed. The graph does all that follows the plan.
  void plan_here(const std::shared_ptr<Transfer>& transfer) noexcept;
  // Runs work that belongs to no transfer, and does not throw.
  void run_aside(const std::function<void()>& work) noexcept;
  // Makes one group of tensors or stages one part, of any transfer. Returns false if none waits.
  bool help() noexcept;

 private:
  class Graph;
  std::unique_ptr<Graph> graph_;
};

// Throws if an older oneTBB, loaded globally, has taken the place of ours.
std::string checked_tbb_version();

}  // namespace mtc
