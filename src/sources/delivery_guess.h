#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "sources/slot_file.h"

namespace mtc {

// Guesses which of its workers' finished batches a DataLoader will deliver next. The loader takes
// the workers in turn, and passes over those that have run out. With `in_order=False`, it takes the
// batches as they are finished. A wrong guess costs only speed.
class DeliveryGuess {
 public:
  DeliveryGuess(uint32_t workers, bool in_order) : workers_(workers), in_order_(in_order) {}

  void note_delivery(const FinishedBatch& batch);

  // Those of `finished` that are among the next `count` deliveries, the soonest first. A batch that
  // is still being made counts too. There are none before the first delivery, which shows the
  // group.
  std::vector<FinishedBatch> upcoming(std::vector<FinishedBatch> finished, size_t count) const;

 private:
  struct Worker {
    uint64_t last_delivered = 0;
    bool passed_over = false;
  };

  uint32_t after(uint32_t worker) const { return (worker + 1) % workers_.size(); }

  std::vector<Worker> workers_;
  bool in_order_;
  std::optional<Maker> latest_;
};

}  // namespace mtc
