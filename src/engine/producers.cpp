#include "engine/producers.h"

#include <algorithm>

namespace mtc {
namespace {

bool is_pinned(const Leaf& leaf, Device& gpu) {
  return leaf.origin == Origin::kHost && leaf.bytes > 0 && gpu.is_pinned(leaf.data);
}

}  // namespace

Producers::Producers(Request& request) {
  if (!request.target.device->is_host()) {
    capture_for_gpu_target(request);
    return;
  }
  for (const DeviceStream& gpu : request.gpus) {
    capture_for_host_target(request, gpu);
  }
}

void Producers::capture(const DeviceStream& producer) {
  pending_.push_back(
      {.device = producer.device, .event = producer.device->record(producer.stream)});
}

void Producers::capture_for_gpu_target(Request& request) {
  Device& gpu = *request.target.device;
  const auto visit = gpu.visit();
  // An idle stream fills nothing, which saves asking the driver about every small leaf.
  const bool busy = !request.settled && !gpu.is_idle(request.target.stream);
  bool filling = false;
  for (Leaf& leaf : request.leaves) {
    if ((!busy && leaf.packed) || !is_pinned(leaf, gpu)) {
      continue;
    }
    // Work on the device follows every copy, and runs on the lane that never waits.
    const bool lane_can_wait = leaf.flat && request.device_work.empty();
    filling |= busy;
    blocks_host_ |= busy && !lane_can_wait;
    leaf.origin = busy && lane_can_wait ? Origin::kFilling : Origin::kPinned;
    // Packing would mean that the CPU waits. The copy engine can wait in its place.
    leaf.packed &= leaf.origin != Origin::kFilling;
  }
  if (filling) {
    capture(request.target);
  }
}

void Producers::capture_for_host_target(const Request& request, const DeviceStream& gpu) {
  const auto on_host = [](const Leaf& leaf) { return leaf.origin == Origin::kHost; };
  const auto pinned = [&](const Leaf& leaf) { return is_pinned(leaf, *gpu.device); };
  if (!request.settled && std::ranges::any_of(request.leaves, on_host) &&
      !gpu.device->is_idle(gpu.stream) && std::ranges::any_of(request.leaves, pinned)) {
    blocks_host_ = true;
    capture(gpu);
  }
}

void Producers::follow_set_aside(const Request& request) {
  follows_set_aside_ = true;
  // A copy to pageable memory holds its thread for as long as it waits.
  blocks_host_ |= !request.options.pinned_staging;
  for (const DeviceStream& gpu : request.gpus) {
    if (std::ranges::any_of(request.leaves, [&](const Leaf& leaf) { return holds(gpu, leaf); })) {
      capture(gpu);
    }
  }
}

bool Producers::finished() const {
  return std::ranges::all_of(pending_, [](const Pending& work) { return work.event->done(); });
}

void Producers::order_lane(Device& device) const {
  for (const Pending& work : pending_) {
    if (work.device == &device) {
      device.wait(device.stream(Lane::kOrdered), *work.event);
    }
  }
}

}  // namespace mtc
