#include "python/pacer.h"

#include <new>
#include <utility>

#include "plan/limits.h"
#include "python/runtime.h"

namespace mtc {

Pacer::~Pacer() {
  if ((mark_ || step_end_) && generation_ != process_generation()) {
    using Marks = std::pair<EventPtr, EventPtr>;
    [[maybe_unused]] static Marks* leaked = nullptr;
    leaked = new (std::nothrow) Marks(std::move(mark_), std::move(step_end_));
  }
}

void Pacer::mark_step_end(const DeviceStream& consumer, bool wanted) {
  Device& device = *consumer.device;
  step_end_.reset();
  if (wanted && !device.is_host() && !device.is_capturing(consumer.stream)) {
    generation_ = process_generation();
    step_end_ = device.record(consumer.stream);
  }
}

Clock::duration Pacer::hold_back(const DeviceStream& consumer) {
  // Small batches count together: an event for each would cost more than their memory is worth.
  Device& device = *consumer.device;
  if (bytes_since_mark_ < kMiB || device.is_host() || device.is_capturing(consumer.stream)) {
    return {};
  }
  const Deadline began = Clock::now();
  if (const EventPtr earlier = mark_) {
    wait_for(*earlier);
  }
  const Clock::duration waited = Clock::now() - began;
  generation_ = process_generation();
  mark_ = device.record(consumer.stream);
  bytes_since_mark_ = 0;
  return waited;
}

}  // namespace mtc
