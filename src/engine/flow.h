#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "engine/transfer.h"

namespace mtc {

// The oneTBB flow graph that runs transfers in the background:
//
//   gate (async) -> open -> work, as many as there are steps and threads
//
// No node throws, waits for another stream, or takes the GIL.
class Flow {
 public:
  explicit Flow(int threads);
  // Waits until every transfer is sent.
  ~Flow();
  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;

  void run(const std::shared_ptr<Transfer>& transfer);
  // Sets workers on the steps of a transfer that the caller has opened.
  void help(const std::shared_ptr<Transfer>& transfer, size_t steps);

 private:
  class Graph;
  std::unique_ptr<Graph> graph_;
};

// Throws if an older oneTBB, loaded globally, has taken the place of ours.
std::string checked_tbb_version();

}  // namespace mtc
