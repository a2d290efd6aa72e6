#include "python/walk/shaper.h"

#include <algorithm>
#include <stdexcept>

#include "plan/cast.h"
#include "plan/limits.h"
#include "plan/strides.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"

namespace mtc {
namespace {

int64_t size_of(c10::ScalarType dtype) {
  return static_cast<int64_t>(c10::elementSize(dtype));
}

ArrayView dense_view(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  return {.dtype = dtype,
          .sizes = sizes,
          .strides = strides,
          .element_size = size_of(dtype),
          .known_dense = true};
}

Dims padded_sizes(std::span<const ArrayView> items, const py::tuple& multiples) {
  Dims sizes{std::ssize(items)};
  for (size_t dim = 0; dim < multiples.size(); ++dim) {
    int64_t largest = 0;
    for (const ArrayView& item : items) {
      largest = std::max(largest, item.sizes[dim]);
    }
    sizes.push_back(round_up(largest, multiples[dim].cast<int64_t>()));
  }
  return sizes;
}

}  // namespace

const PaddedKeys& padded_keys() {
  static const auto* const keys = new PaddedKeys;  // Never freed, as Python ends first.
  return *keys;
}

bool Shaper::can_pad(std::span<const ArrayView> items) {
  return !items.empty() && std::ranges::all_of(items, [&](const ArrayView& item) {
    return item.dtype == items.front().dtype && item.sizes.size() == items.front().sizes.size() &&
           !item.sizes.empty() && item.sizes.size() < kMaxRank && item.origin != Origin::kDevice &&
           std::cmp_less_equal(item.element_size, sizeof(Placement::fill));
  });
}

bool Shaper::widens_on_device(const ArrayView& array, c10::ScalarType dtype) const {
  return spec_->destination.device.is_cuda() && size_of(dtype) > array.element_size;
}

bool Shaper::packs(const ArrayView& array, c10::ScalarType dtype) const {
  const LeafFacts facts{.bytes = byte_count(array.sizes, size_of(dtype)), .must_convert = true};
  return choose_route(facts, spec_->destination, spec_->options) == Route::kPacked;
}

void Shaper::count(const Leaf& leaf) {
  ++(leaf.packed ? walk_->tally.packed : walk_->tally.large);
}

void Shaper::add_cast(const ArrayView& array, c10::ScalarType dtype, bool row_major) {
  if (!widens_on_device(array, dtype)) {
    Leaf& leaf = walk_->leaves.add(array, packs(array, dtype), row_major);
    leaf.cast_to(dtype);
    walk_->tree.last().kind = NodeKind::kTensor;
    walk_->tally.bytes += leaf.bytes;
    count(leaf);
    return;
  }
  const Placer::Job job{.first_item = carried_.size()};
  add_carried(array, array.dtype, packs(array, array.dtype), row_major);
  const Leaf& item = carried_[job.first_item];
  add_made(dense_view(dtype, array.sizes, carried_.output_strides(item)), packs(array, dtype), job);
}

void Shaper::add_padded(std::span<const ArrayView> items, c10::ScalarType dtype,
                        const py::tuple& style) {
  const ArrayView& first = items.front();
  const c10::ScalarType made = can_cast(first.dtype, dtype) ? dtype : first.dtype;
  const py::tuple plan = call(hooks().plan_padding, style, py::int_(first.sizes.size()),
                              py::handle(object_of(first.dtype)), py::handle(object_of(dtype)),
                              py::bool_(made == dtype));
  const Dims sizes = padded_sizes(items, plan[0]);
  byte_count(sizes, std::max(size_of(made), size_of(dtype)));
  open_padded();
  walk_->tree.add(padded_keys().values);
  if (made != dtype) {
    cast_late(dtype);
  }
  add_made(dense_view(made, sizes, row_major_strides(sizes)), false,
           {.first_item = carried_.size(),
            .pads = true,
            .pads_in_front = plan[1].cast<bool>(),
            .fill = plan[2].cast<uint64_t>()});
  const c10::ScalarType carried = widens_on_device(first, made) ? first.dtype : made;
  for (const ArrayView& item : items) {
    add_carried(item, carried, spec_->options.pack, true);
  }
  add_sizes(items, first.sizes.size());
  add_side(style);
}

void Shaper::add_made(const ArrayView& shape, bool packed, Placer::Job job) {
  job.made = walk_->leaves.size();
  jobs_.push_back(job);
  Leaf& leaf = walk_->leaves.add(shape, packed, false);
  leaf.origin = Origin::kMade;
  walk_->tree.last().kind = NodeKind::kTensor;
  walk_->tally.bytes += leaf.bytes;
}

void Shaper::add_carried(const ArrayView& array, c10::ScalarType dtype, bool packed,
                         bool row_major) {
  Leaf& leaf = carried_.add(array, packed, row_major);
  leaf.carried = true;
  leaf.cast_to(dtype);
  count(leaf);
}

void Shaper::add_sizes(std::span<const ArrayView> items, size_t rank) {
  std::vector<int64_t>& numbers = walk_->sources.numbers.emplace_back();
  numbers.reserve(items.size() * rank);
  for (const ArrayView& item : items) {
    numbers.insert(numbers.end(), item.sizes.begin(), item.sizes.end());
  }
  const Dims sizes{std::ssize(items), static_cast<int64_t>(rank)};
  const Dims strides = row_major_strides(sizes);
  ArrayView view = dense_view(c10::kLong, sizes, strides);
  view.data = reinterpret_cast<const std::byte*>(numbers.data());
  // Packed among a worker's leaves, the sizes would keep that buffer from being uploaded whole.
  const bool packed = items.front().origin != Origin::kBlock && packs(view, c10::kLong);
  walk_->leaves.add(view, packed, false);
  walk_->tree.add(padded_keys().sizes).kind = NodeKind::kTensor;
}

void Shaper::cast_late(c10::ScalarType dtype) {
  py::object rebuild = call(hooks().late_cast, py::handle(object_of(dtype)));
  Node& node = walk_->tree.last();
  node.kind = NodeKind::kCustom;
  node.children = 1;
  node.object = std::move(rebuild);
  walk_->tree.note_late_work();
  walk_->tree.add(nullptr);
}

void Shaper::open_padded() {
  Node& node = walk_->tree.last();
  node.kind = NodeKind::kDataclass;
  node.children = 3;
  node.object = hooks().padded_class;
}

void Shaper::add_side(const py::tuple& style) {
  walk_->tree.add(padded_keys().side).object = style[2];
}

void Shaper::finish() {
  if (!jobs_.empty()) {
    walk_->device_work = std::make_shared<Placer>(std::move(jobs_), walk_->leaves.size());
    walk_->leaves.append(carried_);
  }
}

}  // namespace mtc
