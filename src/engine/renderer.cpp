#include "engine/renderer.h"

#include <bit>
#include <cstring>

#include "device/trace.h"
#include "engine/results.h"
#include "images/program.h"

namespace mtc {

std::span<const uint32_t> Rendering::doubts() const {
  return {reinterpret_cast<const uint32_t*>(bytes_of(doubts_)), schedule_->decodings()};
}

const std::vector<size_t>& Rendering::left_to_pillow() {
  if (!left_to_pillow_) {
    left_to_pillow_ = schedule_->left_to_pillow(doubts());
  }
  return *left_to_pillow_;
}

size_t Rendering::decoded_files() const {
  return std::ranges::count(doubts(), 0U);
}

size_t Rendering::made_images() {
  const auto has_image = [&](size_t item) { return images::has_image(items_[item]); };
  return std::ranges::count_if(items_, images::has_image) -
         std::ranges::count_if(left_to_pillow(), has_image);
}

std::string Rendering::blob(size_t index) const {
  const images::Blob& blob = blobs_.at(index);
  std::string bytes(blob.bytes.size(), '\0');
  const c10::Stream lane = device_->stream(Lane::kFree);
  device_->copy(reinterpret_cast<std::byte*>(bytes.data()), images::at<std::byte>(blob.address),
                std::ssize(bytes), lane);
  device_->drain(lane);
  return bytes;
}

void Renderer::plan(const Request& request, const Layout& layout, Results& results) {
  Rendering& rendering = *rendering_;
  rendering.device_ = request.target.device;
  for (const size_t index : blob_leaves_) {
    const Leaf& leaf = request.leaves[index];
    rendering.blobs_.push_back({.bytes = {leaf.data, static_cast<size_t>(leaf.bytes)},
                                .address = images::address_of(results.output(layout, index))});
    rendering.carriers_.push_back(results.storage(layout.place(index).buffer));
  }
  for (Job& job : jobs_) {
    const Leaf& made = request.leaves[job.made];
    std::vector items = images::items_of(rendering.programs_.emplace_back(std::move(job.program)));
    images::place_items(items, images::address_of(results.output(layout, job.made)),
                        request.leaves.sizes(made), request.leaves.output_strides(made),
                        made.element_size);
    std::ranges::move(items, std::back_inserter(rendering.items_));
  }
}

// The scratch memory is freed on return. It belongs to the lane, whose order protects it.
void Renderer::queue(const DeviceStream& lane) {
  const TraceRange range("mtc_loader::render");
  const std::shared_ptr<Rendering> rendering = std::move(rendering_);
  Device& device = *lane.device;
  const auto visit = device.visit();
  const auto pinned = [&](size_t bytes) -> const c10::Storage& {
    return pinned_.emplace_back(device.allocate_pinned_result(static_cast<int64_t>(bytes)));
  };
  rendering->schedule_ = std::make_unique<images::Schedule>(rendering->items_, rendering->blobs_);
  images::Schedule& schedule = *rendering->schedule_;
  // With few sizes, the allocator reuses one block for batch after batch.
  const c10::Storage scratch =
      device.allocate(static_cast<int64_t>(std::bit_ceil(schedule.scratch_bytes())), lane.stream);
  rendering->doubts_ = pinned((schedule.decodings() + 1) * sizeof(uint32_t));
  std::memset(bytes_of(rendering->doubts_), 0, rendering->doubts_.nbytes());
  schedule.plan([&](size_t offset,
                    size_t /*bytes*/) { return images::address_of(bytes_of(scratch) + offset); },
                images::address_of(bytes_of(rendering->doubts_)));
  if (const std::vector<std::byte>& lists = schedule.lists(); !lists.empty()) {
    std::byte* staged = bytes_of(pinned(lists.size()));
    std::ranges::copy(lists, staged);
    const c10::Storage uploaded = device.allocate(std::ssize(lists), lane.stream);
    device.copy(bytes_of(uploaded), staged, std::ssize(lists), lane.stream);
    for (images::Launch launch : schedule.launches()) {
      launch.list += images::address_of(bytes_of(uploaded));
      device.render(launch, lane.stream);
    }
  }
  rendering->end_ = device.record(lane.stream);
}

}  // namespace mtc
