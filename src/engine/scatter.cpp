#include "engine/scatter.h"

#include "engine/results.h"

namespace mtc {

void Scatter::plan(const Request& request, const Layout& layout, Results& results) {
  if (!results.scatters()) {
    return;
  }
  ranges_.reserve(request.leaves.size());
  for (size_t index = 0; index < request.leaves.size(); ++index) {
    const Leaf& leaf = request.leaves[index];
    if (results.scatters(leaf) && leaf.bytes > 0) {
      const Place& place = layout.place(index);
      ranges_.push_back({.from = results.buffer(place.buffer) + place.offset,
                         .into = results.output(request, layout, index),
                         .bytes = static_cast<uint32_t>(leaf.bytes),
                         .zeros = 0});
    }
  }
  carriers_ = results.take_carriers(request, layout);
}

void Scatter::queue(const DeviceStream& lane) {
  lane.device->copy_ranges(ranges_, lane.stream);
}

}  // namespace mtc
