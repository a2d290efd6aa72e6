#pragma once

#include <vector>

#include "device/device.h"
#include "plan/limits.h"

namespace mtc {

// Queues copies within one GPU. The small ones share a kernel, which flush() launches.
class CopyQueue {
 public:
  explicit CopyQueue(const DeviceStream& where) : where_(where) {}

  void add(std::byte* into, const std::byte* from, int64_t bytes) {
    if (bytes > kMaxPackedLeafBytes) {
      where_.device->copy(into, from, bytes, where_.stream);
    } else if (bytes > 0) {
      small_.push_back(
          {.from = from, .into = into, .bytes = static_cast<uint32_t>(bytes), .zeros = 0});
    }
  }

  void flush() {
    if (!small_.empty()) {
      where_.device->copy_ranges(small_, where_.stream);
      small_.clear();
    }
  }

 private:
  DeviceStream where_;
  std::vector<Range> small_;
};

}  // namespace mtc
