#include "engine/sender.h"

#include <algorithm>

#include "plan/limits.h"

namespace mtc {

Sender::Sender(const Request& request, const Layout& layout, StagingPool& pool, Way way)
    : request_(&request),
      layout_(&layout),
      target_(request.target.device),
      stager_(request, layout, pool, way) {}

void Sender::begin(const Producers& producers, Results& results, int threads) {
  const std::vector<Buffer>& buffers = layout_->buffers();
  buffers_.reserve(buffers.size());
  for (uint32_t index = 0; index < buffers.size(); ++index) {
    buffers_.push_back(results.buffer(index));
  }
  scatter_.plan(*request_, *layout_, results);
  for (const std::shared_ptr<DeviceWork>& work : request_->device_work) {
    work->plan(*request_, *layout_, results);
  }
  for (uint32_t index = 0; index < buffers.size() && !request_->device_work.empty(); ++index) {
    if (request_->leaves[buffers[index].first_leaf].carried) {
      carried_.push_back(results.take_buffer(index));
    }
  }
  for (uint32_t index = 0; index < buffers.size(); ++index) {
    const Origin origin = request_->leaves[buffers[index].first_leaf].origin;
    if (buffers[index].bytes == 0 || origin == Origin::kMade || results.is_filled(index)) {
      continue;
    }
    if (origin == Origin::kDevice) {
      download(index, producers);
    } else if (!upload_in_place(index, producers)) {
      stager_.add(index);
    }
  }
  for (UsedLane& used : lanes_) {
    if (!used.gathers.empty()) {
      used.lane.device->copy_ranges(used.gathers, used.lane.stream);
    }
    if (target_->is_host()) {
      // By finish(), the caller may have queued more in its stream.
      used.end = used.lane.device->record(used.lane.stream);
    }
  }
  stager_.plan(buffers_, threads);
  if (stager_.slices() > 0 && !target_->is_host()) {
    use({.device = target_, .stream = request_->staging_stream()});
  }
}

Sender::UsedLane* Sender::find(const DeviceStream& lane) {
  auto* const found = std::ranges::find_if(lanes_, [&](const UsedLane& used) {
    return used.lane.device == lane.device && used.lane.stream == lane.stream;
  });
  return found == lanes_.end() ? nullptr : found;
}

Sender::UsedLane& Sender::use(const DeviceStream& lane) {
  UsedLane* used = find(lane);
  return used != nullptr ? *used
                         : lanes_.emplace_back(UsedLane{.lane = lane, .end = {}, .gathers = {}});
}

Sender::UsedLane& Sender::use(Device& device, Lane lane, const Producers& producers) {
  const DeviceStream ours{.device = &device, .stream = device.stream(lane)};
  if (lane == Lane::kOrdered && find(ours) == nullptr) {
    producers.order_lane(device);
  }
  return use(ours);
}

void Sender::download(uint32_t buffer, const Producers& producers) {
  const LeafList& leaves = request_->leaves;
  const uint32_t first = layout_->buffers()[buffer].first_leaf;
  const DeviceStream& home = request_->home_of(leaves[first]);
  Device& gpu = *home.device;
  UsedLane& used = producers.follows_set_aside() ? use(gpu, Lane::kOrdered, producers) : use(home);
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

void Sender::work_on_device(const Producers& producers) {
  if (!scatter_.empty()) {
    scatter_.queue(use(*target_, Lane::kFree, producers).lane);
  }
  for (const std::shared_ptr<DeviceWork>& work : request_->device_work) {
    work->queue(use(*target_, Lane::kFree, producers).lane);
  }
  carried_.clear();
}

// A new event would also wait for the early uploads of later batches, which share the lane.
void Sender::follow_early_upload() {
  if (!request_->early) {
    return;
  }
  reads_in_place_ = true;
  const DeviceStream lane{.device = target_, .stream = target_->stream(Lane::kFree)};
  if (find(lane) == nullptr) {
    use(lane).end = request_->early->end();
  }
}

void Sender::finish() {
  {
    const auto precedence = precedence_over(request_->reserve.get());
    scatter_.free_carriers();
  }
  const bool only_copies = scatter_.empty() && request_->device_work.empty();
  const EventPtr last_sent = only_copies ? stager_.only_slice_sent() : nullptr;
  try {
    follow_early_upload();
    for (UsedLane& used : lanes_) {
      const auto& [device, stream] = used.lane;
      const bool marked = last_sent && stream == request_->staging_stream();
      if (!used.end) {
        used.end = marked ? last_sent : device->record(stream);
      }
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
