// The walk over a worker's block.

#include <algorithm>
#include <stdexcept>

#include "python/base/gil.h"
#include "python/base/scalars.h"
#include "python/walk/walker.h"

namespace mtc {
namespace {

bool counts_as_contiguous(const ArrayView& view) {
  int64_t step = 1;
  for (size_t dim = view.sizes.size(); dim-- > 0; step *= view.sizes[dim]) {
    if (view.sizes[dim] != 1 && view.strides[dim] != step) {
      return std::ranges::count(view.sizes, 0) > 0;
    }
  }
  return true;
}

}  // namespace

void Walker::visit_block(BlockReader& block, Origin origin, const py::list& objects) {
  std::span<const OutlineNode> rest = block.outline();
  visit_from_block({.block = &block, .rest = &rest, .origin = origin, .objects = objects.ptr()});
}

void Walker::visit_from_block(const Cursor& cursor) {
  const OutlineNode& outline = cursor.next();
  const auto kind = static_cast<NodeKind>(outline.kind);
  const bool moves = kind == NodeKind::kObject && shapes_;
  PyObject* key = cursor.object_at(outline.key);
  auto object = py::reinterpret_borrow<py::object>(cursor.object_at(outline.object));
  if (spec_->pins && (kind == NodeKind::kObject || kind == NodeKind::kExcluded) &&
      !is_builtin_scalar(object.ptr())) {
    object = call(hooks().pin, object, py::bool_(moves));
  }
  if (moves) {
    visit(object.ptr(), key);
    return;
  }
  visit_pending();
  Node& node = add_node(key);
  const NamedDtype above = named_;
  named_ = reads_names_ ? spec_->casts.under(key, above) : above;
  if (is_array(kind)) {
    const ArrayView view = cursor.next_array();
    // As `.contiguous()` does, this leaves a row-major tensor the strides that it has.
    const bool reorder =
        spec_->options.contiguous && (kind == NodeKind::kNumpy || !counts_as_contiguous(view));
    add_leaf(view, route_of_host_array(view), kind, reorder);
  } else if (kind == NodeKind::kPad && shapes_) {
    pad_from_block(cursor, outline.children, object);
  } else if (kind == NodeKind::kImages && shapes_) {
    images_from_block(cursor, outline.children, object);
  } else {
    node.kind = kind;
    node.children = outline.children;
    node.object = std::move(object);
    for (size_t child = 0, parent = current_; child < outline.children; ++child) {
      at_position(parent, child, [&] { visit_from_block(cursor); });
    }
  }
  named_ = above;
}

void Walker::pad_from_block(const Cursor& cursor, uint32_t count, const py::tuple& style) {
  std::vector<ArrayView> items;
  items.reserve(count);
  while (items.size() < count && is_array(static_cast<NodeKind>(cursor.next().kind))) {
    items.push_back(cursor.next_array());
  }
  if (items.size() < count || !Shaper::can_pad(items)) {
    throw std::runtime_error("a worker's packed batch is damaged: a Pad's items do not match");
  }
  shaper_.add_padded(items, dtype_for(items.front().dtype), style);
}

}  // namespace mtc
