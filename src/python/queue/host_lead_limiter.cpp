#include "python/queue/host_lead_limiter.h"

#include <new>
#include <utility>

#include "plan/limits.h"
#include "python/base/runtime.h"

namespace mtc {

HostLeadLimiter::~HostLeadLimiter() {
  if (mark_ && generation_ != process_generation()) {
    [[maybe_unused]] static EventPtr* leaked = nullptr;
    leaked = new (std::nothrow) EventPtr(std::move(mark_));
  }
}

Clock::duration HostLeadLimiter::hold_back(const DeviceStream& consumer) {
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
