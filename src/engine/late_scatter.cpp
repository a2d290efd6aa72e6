#include "engine/late_scatter.h"

#include <algorithm>
#include <utility>

#include "device/trace.h"
#include "engine/copy_queue.h"
#include "engine/request.h"

namespace mtc {

HeldCarriers::~HeldCarriers() {
  Device& device = *reader_.device;
  try {
    if (are_in_use()) {
      device.wait(device.stream(Lane::kFree), *read_until_);
    }
  } catch (const std::exception&) {
    device.drain(reader_.stream);
  }
}

bool HeldCarriers::are_in_use() {
  if (read_until_ && read_until_->done()) {
    read_until_.reset();
  }
  return read_until_ != nullptr;
}

EventPtr scatter_late(std::span<const c10::Storage> outputs, const DeviceStream& where,
                      BlockReserve* reserve) {
  const TraceRange range("mtc_loader::scatter");
  const auto visit = where.device->visit();
  std::vector<int64_t> sizes(outputs.size());
  std::ranges::transform(outputs, sizes.begin(), [](const c10::Storage& output) {
    return output ? static_cast<int64_t>(output.nbytes()) : 0;
  });
  std::vector<c10::DataPtr> blocks = reserve != nullptr && reserve->pool().stream == where.stream
                                         ? reserve->take(sizes, BlockReserve::Need::kAny)
                                         : std::vector<c10::DataPtr>(sizes.size());
  CopyQueue copies(where);
  const auto precedence = precedence_over(reserve);
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index]) {
      continue;
    }
    try {
      if (!blocks[index]) {
        blocks[index] =
            std::move(where.device->allocate(sizes[index], where.stream).mutable_data_ptr());
      }
    } catch (const std::exception&) {
      throw LeafFailure(index);
    }
    copies.add(static_cast<std::byte*>(blocks[index].get()), bytes_of(outputs[index]),
               sizes[index]);
  }
  copies.flush();
  EventPtr copied = where.device->record(where.stream);
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index]) {
      outputs[index].set_data_ptr_noswap(std::move(blocks[index]));
    }
  }
  return copied;
}

}  // namespace mtc
