#include "engine/output_memory.h"

#include "engine/request.h"

namespace mtc {

c10::Storage FreshMemory::take(const Request& request, size_t leaf, int64_t bytes) const {
  const Origin origin = request.leaves[leaf].origin;
  if (origin == Origin::kDevice && request.options.pinned_staging) {
    return request.home_of(request.leaves[leaf]).device->allocate_pinned_result(bytes);
  }
  if (request.pin_results_for != nullptr) {
    return request.pin_results_for->allocate_pinned_result(bytes);
  }
  Device& target = *request.target.device;
  const Lane lane = origin == Origin::kFilling ? Lane::kOrdered : Lane::kFree;
  return target.allocate(bytes, pool_.value_or(target.stream(lane)));
}

void FreshMemory::use_on(const c10::Storage& storage, const DeviceStream& consumer) const {
  if (pool_ != consumer.stream) {
    consumer.device->use_on(storage, consumer.stream);
  }
}

c10::Storage CallersMemory::take(const Request& request, size_t leaf, int64_t bytes) const {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
          c10::DataPtr(addresses_.at(leaf), request.target.device->id())};
}

}  // namespace mtc
