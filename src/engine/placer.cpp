#include "engine/placer.h"

#include <c10/util/SmallVector.h>

#include "engine/results.h"
#include "plan/cast.h"

namespace mtc {
namespace {

using Axes = c10::SmallVector<Axis, 4>;

Axes padded_axes(const LeafList& leaves, const Leaf& made, const Leaf& item, bool in_front) {
  Axes axes(item.rank);
  int64_t from_step = item.element_size;
  int64_t into_step = made.element_size;
  for (size_t dim = item.rank; dim-- > 0;) {
    const int64_t size = leaves.sizes(made)[dim + 1];
    const int64_t have = leaves.sizes(item)[dim];
    axes[dim] = {.size = size,
                 .lead = in_front ? size - have : 0,
                 .have = have,
                 .from_step = from_step,
                 .into_step = into_step};
    from_step *= have;
    into_step *= size;
  }
  return axes;
}

// In a shared buffer, it runs on to the next leaf, so that no old bytes lie between them.
Axis flat_axis(const Layout& layout, const Results& results, size_t index, const Leaf& made,
               const Leaf& item) {
  const Place& place = layout.place(index);
  const bool is_last = place.next_leaf == kNoLeaf || results.is_scattered(index);
  const int64_t room = is_last ? made.bytes : layout.place(place.next_leaf).offset - place.offset;
  return {.size = room / made.element_size,
          .lead = 0,
          .have = made.bytes / made.element_size,
          .from_step = item.element_size,
          .into_step = made.element_size};
}

}  // namespace

void Placer::plan(const Request& request, const Layout& layout, Results& results) {
  const LeafList& leaves = request.leaves;
  for (const Job& job : jobs_) {
    const Leaf& made = leaves[job.made];
    const int64_t items = job.pads ? leaves.sizes(made)[0] : 1;
    for (int64_t index = 0; index < items; ++index) {
      const size_t source = first_carried_ + job.first_item + index;
      const Leaf& item = leaves[source];
      const bool widens = item.dtype != made.dtype;
      const Axes axes = job.pads ? padded_axes(leaves, made, item, job.pads_in_front)
                                 : Axes{flat_axis(layout, results, job.made, made, item)};
      placements_.add({.from = results.output(layout, source),
                       .into = results.output(layout, job.made) + (index * (made.bytes / items)),
                       .unit = made.element_size,
                       .fill = job.fill,
                       .from_type = widens ? number_of(item.dtype) : Number::kRaw,
                       .into_type = widens ? number_of(made.dtype) : Number::kRaw},
                      axes.data(), axes.size());
    }
  }
}

void Placer::queue(const DeviceStream& lane) {
  lane.device->place(placements_, lane.stream);
}

}  // namespace mtc
