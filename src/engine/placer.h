#pragma once

#include <vector>

#include "engine/device_work.h"
#include "plan/leaf.h"

namespace mtc {

// Note [Made and carried leaves]
// A padded or widened output is larger than what crosses the bus. So it is a leaf of Origin::kMade,
// which has no source, and its items are `carried` leaves, which get no tensor. Those come last in
// a request, and their buffers are freed as soon as the kernel that reads them is queued.

// Makes such outputs from their items.
class Placer final : public DeviceWork {
 public:
  struct Job {
    size_t made = 0;
    // Among the carried leaves.
    size_t first_item = 0;
    // Without padding, the one item has the output's shape and strides. With it, the items are
    // row-major, and one for each index of the output's first dimension.
    bool pads = false;
    bool pads_in_front = false;
    uint64_t fill = 0;
  };

  Placer(std::vector<Job> jobs, size_t first_carried)
      : jobs_(std::move(jobs)), first_carried_(first_carried) {}

  void plan(const Request& request, const Layout& layout, Results& results) override;
  void queue(const DeviceStream& lane) override;

 private:
  std::vector<Job> jobs_;
  size_t first_carried_;
  Placements placements_;
};

}  // namespace mtc
