#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "plan/number.h"

// nvcc reads this file too, so it names nothing of torch's.

namespace mtc {

// Of its `size` places, the `have` that follow the first `lead` come from the source.
struct Axis {
  int64_t size;
  int64_t lead;
  int64_t have;
  // In bytes.
  int64_t from_step;
  int64_t into_step;
};

// Writes one array from another on the same device, and `fill` where that has no element.
struct Placement {
  const std::byte* from = nullptr;
  std::byte* into = nullptr;
  // The bytes of a written element: a power of two up to 16. Addresses are aligned to their types.
  int64_t unit = 1;
  // An element of up to 8 bytes, in the low bits.
  uint64_t fill = 0;
  // Both are kRaw, or the second is larger and holds the first exactly. The host takes only kRaw.
  Number from_type = Number::kRaw;
  Number into_type = Number::kRaw;
  // Set by Placements. The outermost comes first.
  size_t first_axis = 0;
  size_t rank = 0;
};

// The work of one launch, with as few axes and as large units as describe it.
class Placements {
 public:
  // Afterwards `fill` is repeated over all of its bits.
  void add(Placement placement, const Axis* axes, size_t rank);

  const std::vector<Placement>& all() const { return all_; }
  const Axis* axes_of(const Placement& placement) const { return &axes_[placement.first_axis]; }

 private:
  void merge_axes(Placement& placement, const Axis* axes, size_t rank);
  void enlarge_unit(Placement& placement);

  std::vector<Placement> all_;
  std::vector<Axis> axes_;
};

void place_on_host(const Placements& placements);

}  // namespace mtc
