#include "python/walk/shaper.h"

#include <c10/util/accumulate.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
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
  const size_t item = carried_.size();
  add_carried(array, array.dtype, packs(array, array.dtype), row_major);
  const ArrayView shape = dense_view(dtype, array.sizes, carried_.output_strides(carried_[item]));
  jobs_.push_back({.made = add_made(shape, packs(array, dtype), false), .first_item = item});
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
  jobs_.push_back(
      {.made = add_made(dense_view(made, sizes, row_major_strides(sizes)), false, false),
       .first_item = carried_.size(),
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

void Shaper::add_blob(const ArrayView& blob) {
  blobs_.push_back(carried_.size());
  add_carried(blob, blob.dtype, spec_->options.pack, true);
}

void Shaper::add_rendered(const py::object& description, c10::ScalarType dtype) {
  const auto sizes = description.attr("shape").cast<std::vector<int64_t>>();
  const auto strides = description.attr("strides").cast<std::vector<int64_t>>();
  const py::bytes bytes = description.attr("program");
  std::vector<double> program(py::len(bytes) / sizeof(double));
  std::memcpy(program.data(), PyBytes_AS_STRING(bytes.ptr()), py::len(bytes));
  if (!walk_->rendering) {
    walk_->rendering = std::make_shared<Rendering>();
  }
  py::object finish =
      call(description.attr("finisher"), py::cast(walk_->rendering), py::int_(rendered_items_));
  rendered_items_ += c10::multiply_integers(sizes.begin(), sizes.end() - 3);
  Node& node = walk_->tree.last();
  node.kind = NodeKind::kCustom;
  node.children = 1;
  node.object = std::move(finish);
  walk_->tree.add(nullptr);
  const size_t made = add_made(dense_view(dtype, sizes, strides), false, spec_->options.contiguous);
  render_jobs_.push_back({.made = made, .program = std::move(program)});
}

size_t Shaper::add_made(const ArrayView& shape, bool packed, bool row_major) {
  Leaf& leaf = walk_->leaves.add(shape, packed, row_major);
  leaf.origin = Origin::kMade;
  walk_->tree.last().kind = NodeKind::kTensor;
  walk_->tally.bytes += leaf.bytes;
  return walk_->leaves.size() - 1;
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
  const size_t first_carried = walk_->leaves.size();
  if (!jobs_.empty()) {
    walk_->device_work.push_back(std::make_shared<Placer>(std::move(jobs_), first_carried));
  }
  if (!render_jobs_.empty()) {
    std::ranges::for_each(blobs_, [&](size_t& leaf) { leaf += first_carried; });
    walk_->device_work.push_back(
        std::make_shared<Renderer>(std::move(render_jobs_), std::move(blobs_), walk_->rendering));
  }
  if (carried_.size() > 0) {
    walk_->leaves.append(carried_);
  }
}

}  // namespace mtc
