#include "engine/results.h"

#include <bit>
#include <stdexcept>

#include "device/lasting_storage.h"
#include "engine/mover.h"
#include "engine/tensor_maker.h"

namespace mtc {

Results::Results(const Request& request, const Layout& layout)
    : given_(request.output_memory), tensors_(request.leaves.size()) {
  const auto& [device, stream] = request.target;
  if (request.in_callers_stream) {
    fresh_ = FreshMemory(stream);
  } else if (!given_ && request.prefer_callers_pool && device->is_idle(stream)) {
    fresh_ = FreshMemory(stream);
    allocate(request, layout);
    if (device->is_idle(stream)) {
      return;
    }
    fresh_ = FreshMemory();
    buffers_.clear();
    scattered_.clear();
  }
  allocate(request, layout);
}

c10::Storage Results::take_early(const Request& request, const Layout& layout, size_t buffer) {
  if (!request.early) {
    return {};
  }
  const Buffer& wanted = layout.buffers()[buffer];
  c10::Storage storage =
      request.early->take(layout.ready_made(request.leaves, wanted), wanted.bytes);
  filled_.resize(layout.buffers().size());
  filled_[buffer] = static_cast<bool>(storage);
  return storage;
}

void Results::allocate(const Request& request, const Layout& layout) {
  Device& target = *request.target.device;
  size_t leaf = 0;
  try {
    buffers_.reserve(layout.buffers().size());
    for (const Buffer& buffer : layout.buffers()) {
      leaf = buffer.first_leaf;
      const bool carried = request.leaves[leaf].carried;
      const bool scattered = !carried && buffer.packed && request.options.independent;
      c10::Storage storage = take_early(request, layout, buffers_.size());
      if (!storage) {
        storage = carried || scattered ? target.allocate(buffer.bytes, target.stream(Lane::kFree))
                                       : memory().take(request, leaf, buffer.bytes);
      }
      const bool shared_on_host = !carried && !scattered && !given_ && target.is_host() &&
                                  buffer.first_leaf != buffer.last_leaf;
      buffers_.push_back(shared_on_host ? LastingStorage::from(storage) : std::move(storage));
      if (!scattered) {
        continue;
      }
      scattered_.resize(request.leaves.size());
      for (; leaf != kNoLeaf; leaf = layout.place(leaf).next_leaf) {
        scattered_[leaf] = memory().take(request, leaf, request.leaves[leaf].bytes);
      }
    }
  } catch (const std::exception&) {
    throw LeafFailure(leaf);
  }
}

std::byte* Results::output(const Request& request, const Layout& layout, size_t leaf) const {
  if (scatters(request.leaves[leaf])) {
    return bytes_of(scattered_[leaf]);
  }
  return buffer(layout.place(leaf).buffer) + layout.place(leaf).offset;
}

std::vector<c10::Storage> Results::take_carriers(const Request& request, const Layout& layout) {
  std::vector<c10::Storage> carriers;
  for (size_t index = 0; scatters() && index < buffers_.size(); ++index) {
    if (scatters(request.leaves[layout.buffers()[index].first_leaf])) {
      carriers.push_back(std::move(buffers_[index]));
    }
  }
  return carriers;
}

void Results::make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end) {
  TensorMaker maker(request.target.device->id(), request.inference_mode, end - begin);
  for (size_t index = begin; index < end && !request.leaves[index].carried; ++index) {
    const Leaf& leaf = request.leaves[index];
    const Place& place = layout.place(index);
    const bool alone = scatters(leaf);
    tensors_[index] = maker.make(alone ? scattered_[index] : buffers_[place.buffer], leaf.dtype,
                                 request.leaves.sizes(leaf), request.leaves.output_strides(leaf),
                                 alone ? 0 : place.offset >> std::countr_zero(leaf.element_size));
  }
}

template <typename Visit>
void Results::for_each_storage(Visit visit) const {
  for (const auto* storages : {&buffers_, &scattered_}) {
    for (const c10::Storage& storage : *storages) {
      if (storage) {
        visit(storage);
      }
    }
  }
}

void Results::use_on(const DeviceStream& consumer) const {
  if (moved_ && !moved_->done()) {
    consumer.device->wait(consumer.stream, *moved_);
  }
  if (!consumer.device->is_host()) {
    for_each_storage([&](const c10::Storage& storage) { memory().use_on(storage, consumer); });
  }
}

void Results::hand_to(const DeviceStream& consumer, bool moving) {
  if (!moving || given_ || fresh_.pool() == consumer.stream ||
      consumer.device->is_capturing(consumer.stream)) {
    use_on(consumer);
    return;
  }
  Mover mover(consumer, fresh_.pool());
  for_each_storage([&](const c10::Storage& storage) { mover.add(storage); });
  mover.flush();
  moved_ = mover.copied();
  fresh_ = FreshMemory(consumer.stream);
}

}  // namespace mtc
