#pragma once

#include <utility>

#include "engine/results.h"
#include "python/runtime.h"
#include "python/walker.h"

namespace mtc {

// What is left of a copy whose result was built as it was pulled. The copy's own code, which the
// step before a delivery would have pushed out of the caches, need not run again.
class EarlyBatch : public OwnedByProcess {
 public:
  // Work in `origin` needs no wait for the batch. Any other waits for `sent`, unless that is null.
  EarlyBatch(py::object batch, Results results, Tally tally, DeviceStream origin, EventPtr sent)
      : batch_(std::move(batch)),
        results_(std::move(results)),
        tally_(std::move(tally)),
        origin_(origin),
        sent_(std::move(sent)) {}

  // As Copy::take().
  py::object take() {
    Device& device = *origin_.device;
    if (const DeviceStream consumer = current_stream_of(device);
        consumer.stream != origin_.stream) {
      if (sent_ && !sent_->done()) {
        device.wait(consumer.stream, *sent_);
      }
      results_.hand_to(consumer, !device.tracks_use());
    }
    return std::move(batch_);
  }

  const Tally& tally() const { return tally_; }

 private:
  py::object batch_;
  Results results_;
  Tally tally_;
  DeviceStream origin_;
  EventPtr sent_;
};

}  // namespace mtc
