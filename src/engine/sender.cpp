#include "engine/sender.h"

#include <algorithm>

#include "plan/limits.h"

namespace mtc {

Sender::Sender(const Request& request, const Layout& layout, StagingPool& pool, bool cheap)
    : request_(&request),
      layout_(&layout),
      target_(request.target.device),
      stager_(request, layout, pool, cheap) {}

void Sender::begin(const Producers& producers, Results& results, int threads) {
  const std::vector<Buffer>& buffers = layout_->buffers();
  buffers_.reserve(buffers.size());
  for (uint32_t index = 0; index < buffers.size(); ++index) {
    buffers_.push_back(results.buffer(index));
  }
  plan_scatter(results);
  for (uint32_t index = 0; index < buffers.size(); ++index) {
    if (buffers[index].bytes == 0) {
      continue;
    }
    if (request_->leaves[buffers[index].first_leaf].origin == Origin::kDevice) {
      download(index, producers);
    } else if (!upload_in_place(index, producers)) {
      stager_.add(index);
    }
  }
  for (const UsedLane& used : lanes_) {
    if (!used.gathers.empty()) {
      used.lane.device->copy_ranges(used.gathers, used.lane.stream);
    }
  }
  stager_.plan(buffers_, threads);
  if (stager_.slices() > 0 && !target_->is_host()) {
    use(*target_, Lane::kFree, producers);
  }
}

Sender::UsedLane& Sender::use(Device& device, Lane lane, const Producers& producers) {
  const c10::Stream stream = device.stream(lane);
  for (UsedLane& used : lanes_) {
    if (used.lane.device == &device && used.lane.stream == stream) {
      return used;
    }
  }
  if (lane == Lane::kOrdered) {
    producers.order_lane(device);
  }
  lanes_.push_back({.lane = {.device = &device, .stream = stream}, .end = {}, .gathers = {}});
  return lanes_.back();
}

void Sender::download(uint32_t buffer, const Producers& producers) {
  const LeafList& leaves = request_->leaves;
  const uint32_t first = layout_->buffers()[buffer].first_leaf;
  Device& gpu = home_of(*request_, leaves[first]);
  UsedLane& used = use(gpu, Lane::kOrdered, producers);
  reads_in_place_ = true;
  if (!request_->options.pinned_staging || leaves[first].bytes > kMaxPackedLeafBytes) {
    gpu.copy(buffers_[buffer], leaves[first].data, leaves[first].bytes, used.lane.stream);
    return;
  }
  for (uint32_t index = first; index != kNoLeaf; index = layout_->place(index).next_leaf) {
    const Place& place = layout_->place(index);
    const int64_t end = place.offset + leaves[index].bytes;
    const int64_t gap =
        place.next_leaf == kNoLeaf ? 0 : layout_->place(place.next_leaf).offset - end;
    used.gathers.push_back({.from = leaves[index].data,
                            .into = buffers_[buffer] + place.offset,
                            .bytes = static_cast<uint32_t>(leaves[index].bytes),
                            .zeros = static_cast<uint32_t>(gap)});
  }
}

bool Sender::upload_in_place(uint32_t buffer, const Producers& producers) {
  const Buffer& into = layout_->buffers()[buffer];
  const Origin origin = request_->leaves[into.first_leaf].origin;
  const bool needs_staging =
      origin == Origin::kFile || (origin == Origin::kHost && request_->options.pinned_staging);
  if (target_->is_host() || needs_staging) {
    return false;
  }
  const std::byte* from = layout_->ready_made(request_->leaves, into);
  if (from == nullptr) {
    return false;
  }
  const Lane lane = origin == Origin::kFilling ? Lane::kOrdered : Lane::kFree;
  reads_in_place_ = true;
  target_->copy(buffers_[buffer], from, into.bytes, use(*target_, lane, producers).lane.stream);
  return true;
}

void Sender::plan_scatter(Results& results) {
  if (!results.scatters()) {
    return;
  }
  scatters_.reserve(request_->leaves.size());
  for (size_t index = 0; index < request_->leaves.size(); ++index) {
    const Leaf& leaf = request_->leaves[index];
    if (leaf.packed && leaf.bytes > 0) {
      const Place& place = layout_->place(index);
      scatters_.push_back({.from = buffers_[place.buffer] + place.offset,
                           .into = results.scattered(index),
                           .bytes = static_cast<uint32_t>(leaf.bytes),
                           .zeros = 0});
    }
  }
  carriers_ = results.take_carriers(*layout_);
}

void Sender::scatter() {
  if (!scatters_.empty()) {
    target_->copy_ranges(scatters_, target_->stream(Lane::kFree));
  }
}

void Sender::finish() {
  carriers_.clear();  // Only the free lane reuses them, and its work is in order.
  const EventPtr last_sent = scatters_.empty() ? stager_.only_slice_sent() : nullptr;
  try {
    for (UsedLane& used : lanes_) {
      const auto& [device, stream] = used.lane;
      const bool marked = last_sent && stream == device->stream(Lane::kFree);
      used.end = marked ? last_sent : device->record(stream);
    }
  } catch (...) {
    drain();
    lanes_.clear();
    throw;
  }
}

bool Sender::done() const {
  return std::ranges::all_of(lanes_, [](const UsedLane& used) { return used.end->done(); });
}

void Sender::make_wait(const DeviceStream& consumer) const {
  for (const UsedLane& used : lanes_) {
    if (!used.end->done()) {
      consumer.device->wait(consumer.stream, *used.end);
    }
  }
}

void Sender::drain() const noexcept {
  for (const UsedLane& used : lanes_) {
    used.lane.device->drain(used.lane.stream);
  }
}

}  // namespace mtc
