#include "engine/results.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "device/backoff.h"
#include "device/lasting_storage.h"
#include "engine/mover.h"
#include "engine/storage_maker.h"
#include "engine/tensor_maker.h"

namespace mtc {
namespace {

bool is_carrier(const Request& request, const Buffer& buffer) {
  return request.options.independent && buffer.first_leaf != buffer.last_leaf &&
         !request.leaves[buffer.first_leaf].carried;
}

// A storage that does not own its bytes yet. See Note [Scattering at the hand-over].
c10::Storage part_of(const c10::Storage& carrier, int64_t offset, int64_t bytes,
                     StorageMaker& storages) {
  return storages.make({bytes_of(carrier) + offset, carrier.device()}, bytes, carrier.allocator());
}

}  // namespace

Results::Results(const Request& request, const Layout& layout)
    : given_(request.output_memory),
      reserve_(request.reserve),
      scatters_late_(request.separation == Separation::kAtHandOver),
      tensors_(request.leaves.size()) {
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
    carriers_.clear();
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

std::vector<c10::DataPtr> Results::take_reserved(const Request& request) {
  if (!reserve_ || scatters_late_ || given_) {
    return {};
  }
  std::vector<int64_t> sizes(request.leaves.size());
  std::ranges::transform(request.leaves, sizes.begin(), [](const Leaf& leaf) {
    return leaf.packed && !leaf.carried ? leaf.bytes : 0;
  });
  // With the caller's own pool, the constructor sees to it that every block is safe.
  return reserve_->take(sizes,
                        fresh_.pool() ? BlockReserve::Need::kAny : BlockReserve::Need::kIdle);
}

void Results::allocate(const Request& request, const Layout& layout) {
  Device& target = *request.target.device;
  size_t leaf = 0;
  try {
    std::vector<c10::DataPtr> blocks = take_reserved(request);
    reserved_.assign(blocks.size(), false);
    // Taking turns for each block would move the allocator's tables between two CPUs each time.
    const auto precedence = precedence_over(reserve_.get());
    StorageMaker storages(reserve_ ? reserve_->turns() : nullptr, request.leaves.size());
    const auto take_output = [&](int64_t bytes) {
      if (blocks.empty()) {
        return memory().take(request, leaf, bytes);
      }
      reserved_[leaf] = static_cast<bool>(blocks[leaf]);
      if (reserved_[leaf]) {
        return storages.make(std::move(blocks[leaf]), bytes, reserve_->allocator());
      }
      const c10::Storage own = memory().take(request, leaf, bytes);
      return storages.make(std::move(own.mutable_data_ptr()), bytes, own.allocator());
    };
    buffers_.reserve(layout.buffers().size());
    for (const Buffer& buffer : layout.buffers()) {
      leaf = buffer.first_leaf;
      const bool only_carries = request.leaves[leaf].carried || is_carrier(request, buffer);
      c10::Storage storage = take_early(request, layout, buffers_.size());
      if (!storage) {
        storage = only_carries ? target.allocate(buffer.bytes, target.stream(Lane::kFree))
                               : take_output(buffer.bytes);
      }
      const bool shared_on_host =
          !only_carries && !given_ && target.is_host() && buffer.first_leaf != buffer.last_leaf;
      buffers_.push_back(shared_on_host ? LastingStorage::from(storage) : std::move(storage));
      if (!is_carrier(request, buffer)) {
        continue;
      }
      carriers_.push_back(buffers_.size() - 1);
      scattered_.resize(request.leaves.size());
      for (; leaf != kNoLeaf; leaf = layout.place(leaf).next_leaf) {
        const int64_t bytes = request.leaves[leaf].bytes;
        scattered_[leaf] =
            scatters_late_ ? part_of(buffers_.back(), layout.place(leaf).offset, bytes, storages)
                           : take_output(bytes);
      }
    }
  } catch (const std::exception&) {
    throw LeafFailure(leaf);
  }
}

std::byte* Results::output(const Layout& layout, size_t leaf) const {
  if (is_scattered(leaf)) {
    return bytes_of(scattered_[leaf]);
  }
  return buffer(layout.place(leaf).buffer) + layout.place(leaf).offset;
}

std::vector<c10::Storage> Results::take_carriers() {
  std::vector<c10::Storage> carriers;
  carriers.reserve(carriers_.size());
  for (const size_t index : std::exchange(carriers_, {})) {
    carriers.push_back(std::move(buffers_[index]));
  }
  return carriers;
}

void Results::make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end) {
  TensorMaker maker(request.target.device->id(), request.inference_mode, end - begin);
  for (size_t index = begin; index < end && !request.leaves[index].carried; ++index) {
    const Leaf& leaf = request.leaves[index];
    const Place& place = layout.place(index);
    const bool alone = is_scattered(index);
    tensors_[index] = maker.make(alone ? scattered_[index] : buffers_[place.buffer], leaf.dtype,
                                 request.leaves.sizes(leaf), request.leaves.output_strides(leaf),
                                 alone ? 0 : place.offset >> std::countr_zero(leaf.element_size));
  }
}

template <typename Visit>
void Results::for_each_storage(bool with_reserved, Visit visit) const {
  for (const c10::Storage& storage : buffers_) {
    if (storage) {
      visit(storage);
    }
  }
  for (size_t leaf = 0; leaf < scattered_.size(); ++leaf) {
    if (scattered_[leaf] && (with_reserved || !is_reserved(leaf))) {
      visit(scattered_[leaf]);
    }
  }
}

void Results::use_on(const DeviceStream& consumer) const {
  if (moved_ && !moved_->done()) {
    consumer.device->wait(consumer.stream, *moved_);
  }
  if (!consumer.device->is_host()) {
    const bool is_reserves_stream = reserve_ && reserve_->pool().stream == consumer.stream;
    for_each_storage(!is_reserves_stream,
                     [&](const c10::Storage& storage) { memory().use_on(storage, consumer); });
  }
}

void Results::finish_scatter(const DeviceStream& consumer) {
  Device& device = *consumer.device;
  const DeviceStream lane{.device = &device, .stream = device.stream(Lane::kFree)};
  if (device.is_capturing(consumer.stream)) {  // The kernel would become a part of the graph.
    const EventPtr copied = scatter_late(scattered_, lane, nullptr);
    take_carriers();
    for (Backoff backoff; !copied->done(); backoff.pause()) {
    }
    return;
  }
  EventPtr copied = scatter_late(scattered_, consumer, reserve_.get());
  scattered_.clear();
  held_ = std::make_unique<HeldCarriers>(take_carriers(), consumer, std::move(copied));
}

void Results::hand_to(const DeviceStream& consumer, bool moving) {
  if (scatters_late_ && !carriers_.empty()) {
    finish_scatter(consumer);
  }
  if (!moving || given_ || fresh_.pool() == consumer.stream ||
      consumer.device->is_capturing(consumer.stream)) {
    use_on(consumer);
    return;
  }
  std::vector pools{fresh_.pool().value_or(consumer.device->stream(Lane::kOrdered))};
  if (!fresh_.pool()) {
    pools.push_back(consumer.device->stream(Lane::kFree));
  }
  if (!reserved_.empty()) {
    pools.push_back(reserve_->pool().stream);
  }
  Mover mover(consumer, std::move(pools));
  for_each_storage(true, [&](const c10::Storage& storage) { mover.add(storage); });
  mover.flush();
  moved_ = mover.copied();
  reserved_.clear();
  fresh_ = FreshMemory(consumer.stream);
}

}  // namespace mtc
