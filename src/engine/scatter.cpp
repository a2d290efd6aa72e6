#include "engine/scatter.h"

#include "engine/results.h"

namespace mtc {

void Scatter::plan(const Request& request, const Layout& layout, Results& results) {
  if (!results.scatters_on_lane()) {
    return;
  }
  ranges_.reserve(request.leaves.size());
  for (size_t index = 0; index < request.leaves.size(); ++index) {
    const Leaf& leaf = request.leaves[index];
    if (results.is_scattered(index) && leaf.bytes > 0 && leaf.origin != Origin::kMade) {
      const Place& place = layout.place(index);
      ranges_.push_back({.from = results.buffer(place.buffer) + place.offset,
                         .into = results.output(layout, index),
                         .bytes = static_cast<uint32_t>(leaf.bytes),
                         .zeros = 0});
    }
  }
  carriers_ = results.take_carriers();
}

void Scatter::queue(const DeviceStream& lane) {
  lane.device->copy_ranges(ranges_, lane.stream);
}

}  // namespace mtc
