#include "device/placement.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace mtc {
namespace {

constexpr int64_t kLargestUnit = 16;

uint64_t repeated(uint64_t fill, int64_t unit) {
  for (int64_t bits = 8 * unit; bits < 64; bits *= 2) {
    fill |= fill << bits;
  }
  return fill;
}

void fill_row(const Placement& placement, std::byte* into, int64_t count, int64_t step) {
  const std::array<uint64_t, 2> pattern{placement.fill, placement.fill};
  const int64_t unit = placement.unit;
  if (step == unit) {
    for (; count * unit >= kLargestUnit; count -= kLargestUnit / unit, into += kLargestUnit) {
      std::memcpy(into, pattern.data(), kLargestUnit);
    }
  }
  for (int64_t index = 0; index < count; ++index) {
    std::memcpy(into + (index * step), pattern.data(), unit);
  }
}

void copy_row(const Axis& axis, int64_t unit, const std::byte* from, std::byte* into) {
  const bool is_run = axis.from_step == unit && axis.into_step == unit;
  for (int64_t index = 0; index < axis.have; index += is_run ? axis.have : 1) {
    std::memcpy(into + (index * axis.into_step), from + (index * axis.from_step),
                is_run ? axis.have * unit : unit);
  }
}

// A null `from` stands for padding.
void place(const Placement& placement, std::span<const Axis> axes, const std::byte* from,
           std::byte* into) {
  const Axis& axis = axes.front();
  const int64_t end = from == nullptr ? axis.lead : axis.lead + axis.have;
  if (axes.size() == 1) {
    fill_row(placement, into, axis.lead, axis.into_step);
    if (from != nullptr) {
      copy_row(axis, placement.unit, from, into + (axis.lead * axis.into_step));
    }
    fill_row(placement, into + (end * axis.into_step), axis.size - end, axis.into_step);
    return;
  }
  for (int64_t index = 0; index < axis.size; ++index) {
    const bool inside = index >= axis.lead && index < end;
    place(placement, axes.subspan(1),
          inside ? from + ((index - axis.lead) * axis.from_step) : nullptr,
          into + (index * axis.into_step));
  }
}

}  // namespace

void Placements::add(Placement placement, const Axis* axes, size_t rank) {
  if (std::any_of(axes, axes + rank, [](const Axis& axis) { return axis.size == 0; })) {
    return;
  }
  placement.fill = repeated(placement.fill, placement.unit);
  merge_axes(placement, axes, rank);
  if (placement.from_type == Number::kRaw) {
    enlarge_unit(placement);
  }
  all_.push_back(placement);
}

void Placements::merge_axes(Placement& placement, const Axis* axes, size_t rank) {
  placement.first_axis = axes_.size();
  for (const Axis& axis : std::span(axes, rank)) {
    if (axis.size == 1 && axis.have == 1) {
      continue;
    }
    Axis* outer = axes_.size() > placement.first_axis ? &axes_.back() : nullptr;
    if (outer != nullptr && axis.have == axis.size &&
        outer->from_step == axis.size * axis.from_step &&
        outer->into_step == axis.size * axis.into_step) {
      *outer = {.size = outer->size * axis.size,
                .lead = outer->lead * axis.size,
                .have = outer->have * axis.size,
                .from_step = axis.from_step,
                .into_step = axis.into_step};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.size() == placement.first_axis) {
    const int64_t unit = placement.unit;
    axes_.push_back({.size = 1, .lead = 0, .have = 1, .from_step = unit, .into_step = unit});
  }
  placement.rank = axes_.size() - placement.first_axis;
}

void Placements::enlarge_unit(Placement& placement) {
  Axis& inner = axes_.back();
  if (inner.from_step != placement.unit || inner.into_step != placement.unit) {
    return;
  }
  uint64_t bits = reinterpret_cast<uintptr_t>(placement.from) |
                  reinterpret_cast<uintptr_t>(placement.into) | kLargestUnit |
                  ((inner.size | inner.lead | inner.have) * placement.unit);
  for (const Axis& outer : std::span(axes_).subspan(placement.first_axis, placement.rank - 1)) {
    bits |= outer.from_step | outer.into_step;
  }
  const auto unit = static_cast<int64_t>(bits & -bits);
  if (const int64_t factor = unit / placement.unit; factor > 1) {
    inner = {.size = inner.size / factor,
             .lead = inner.lead / factor,
             .have = inner.have / factor,
             .from_step = unit,
             .into_step = unit};
    placement.unit = unit;
  }
}

void place_on_host(const Placements& placements) {
  for (const Placement& placement : placements.all()) {
    place(placement, {placements.axes_of(placement), placement.rank}, placement.from,
          placement.into);
  }
}

}  // namespace mtc
