#include "engine/results.h"

#include <c10/core/InferenceMode.h>

#include <bit>
#include <stdexcept>

namespace mtc {

namespace {

// The keys that PyTorch gives a new tensor in the request's mode.
c10::DispatchKeySet dispatch_keys(const Request& request) {
  const c10::InferenceMode mode(request.inference_mode);
  const c10::Device device = request.target.device->id();
  const c10::DispatchKeySet backend(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return c10::TensorImpl(backend, caffe2::TypeMeta::Make<float>(), device).key_set();
}

}  // namespace

Device& home_of(const Request& request, const Leaf& leaf) {
  for (const DeviceStream& gpu : request.gpus) {
    if (gpu.device->id().index() == leaf.device) {
      return *gpu.device;
    }
  }
  throw std::logic_error("a leaf is on a device that its request does not list");
}

Results::Results(const Request& request, const Layout& layout) : tensors_(request.leaves.size()) {
  const auto& [device, stream] = request.target;
  if (request.prefer_callers_pool && device->is_idle(stream)) {
    callers_pool_ = stream;
    allocate(request, layout);
    if (device->is_idle(stream)) {
      return;
    }
    callers_pool_.reset();
    buffers_.clear();
    scattered_.clear();
  }
  allocate(request, layout);
}

void Results::allocate(const Request& request, const Layout& layout) {
  Device& target = *request.target.device;
  size_t leaf = 0;
  try {
    buffers_.reserve(layout.buffers().size());
    for (const Buffer& buffer : layout.buffers()) {
      leaf = buffer.first_leaf;
      if (!buffer.packed || !request.options.independent) {
        buffers_.push_back(allocate_for(request, request.leaves[leaf], buffer.bytes));
        continue;
      }
      buffers_.push_back(target.allocate(buffer.bytes, target.stream(Lane::kFree)));
      scattered_.resize(request.leaves.size());
      for (; leaf != kNoLeaf; leaf = layout.place(leaf).next_leaf) {
        scattered_[leaf] = allocate_for(request, request.leaves[leaf], request.leaves[leaf].bytes);
      }
    }
  } catch (const std::exception&) {
    throw LeafFailure(leaf);
  }
}

c10::Storage Results::allocate_for(const Request& request, const Leaf& leaf, int64_t bytes) const {
  if (leaf.origin == Origin::kDevice && request.options.pinned_staging) {
    return home_of(request, leaf).allocate_pinned_result(bytes);
  }
  if (request.pin_results_for != nullptr) {
    return request.pin_results_for->allocate_pinned_result(bytes);
  }
  Device& target = *request.target.device;
  const Lane lane = leaf.origin == Origin::kFilling ? Lane::kOrdered : Lane::kFree;
  return target.allocate(bytes, callers_pool_.value_or(target.stream(lane)));
}

std::vector<c10::Storage> Results::take_carriers(const Layout& layout) {
  std::vector<c10::Storage> carriers;
  for (size_t index = 0; scatters() && index < buffers_.size(); ++index) {
    if (layout.buffers()[index].packed) {
      carriers.push_back(std::move(buffers_[index]));
    }
  }
  return carriers;
}

// Goes around the dispatcher, which would cost twenty times as much and make the outputs share one
// version counter. The constructor tagged VIEW differs only in taking the keys as they are.
void Results::make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end) {
  const c10::DispatchKeySet keys = dispatch_keys(request);
  for (size_t index = begin; index < end; ++index) {
    const Leaf& leaf = request.leaves[index];
    const Place& place = layout.place(index);
    const bool alone = leaf.packed && scatters();
    at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(alone ? scattered_[index] : buffers_[place.buffer]), keys,
        caffe2::TypeMeta::fromScalarType(leaf.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
        request.leaves.sizes(leaf), request.leaves.output_strides(leaf),
        alone ? 0 : place.offset >> std::countr_zero(leaf.element_size));
    tensors_[index] = std::move(tensor);
  }
}

void Results::use_on(const DeviceStream& consumer) const {
  if (consumer.device->is_host() || callers_pool_ == consumer.stream) {
    return;
  }
  for (const auto* storages : {&buffers_, &scattered_}) {
    for (const c10::Storage& storage : *storages) {
      if (storage) {
        consumer.device->use_on(storage, consumer.stream);
      }
    }
  }
}

}  // namespace mtc
