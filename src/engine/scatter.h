#pragma once

#include <vector>

#include "engine/device_work.h"

namespace mtc {

// Moves packed leaves from the buffers that carried them to allocations of their own. It belongs on
// the free lane: only that lane reuses the carriers, so they may be freed once it is queued.
class Scatter final : public DeviceWork {
 public:
  void plan(const Request& request, const Layout& layout, Results& results) override;
  void queue(const DeviceStream& lane) override;

  bool empty() const { return ranges_.empty(); }
  void free_carriers() { carriers_.clear(); }

 private:
  std::vector<c10::Storage> carriers_;
  std::vector<Range> ranges_;
};

}  // namespace mtc
