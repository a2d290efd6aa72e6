// What the walk does with a Pad.

#include "python/base/gil.h"
#include "python/walk/array_views.h"
#include "python/walk/walker.h"

namespace mtc {
namespace {

// An item without values has no say in the dtype: `torch.tensor([])` is a float tensor.
void give_empty_items_the_common_dtype(std::span<ArrayView> items) {
  const auto is_empty = [](const ArrayView& item) { return std::ranges::count(item.sizes, 0) > 0; };
  const auto with_values = std::ranges::find_if_not(items, is_empty);
  for (ArrayView& item : items) {
    if (is_empty(item)) {
      const ArrayView& model = with_values == items.end() ? items.front() : *with_values;
      item.dtype = model.dtype;
      item.element_size = model.element_size;
    }
  }
}

}  // namespace

std::optional<ArrayView> Walker::view_of_item(py::handle item) {
  if (Py_TYPE(item.ptr()) == tensor_type_ && is_plain(tensor_of(item.ptr()))) {
    const at::TensorBase& tensor = tensor_of(item.ptr());
    const bool stays_shared = hand_off_ && is_in_foreign_shared_memory(tensor);
    return stays_shared ? std::nullopt : std::optional(view_of_tensor(tensor));
  }
  const auto view =
      treatments_.of(Py_TYPE(item.ptr())).is_numpy ? view_of_numpy(item) : std::nullopt;
  return view && hand_off_ && view->byte_swapped ? std::nullopt : view;
}

void Walker::visit_pad(const py::object& pad) {
  const py::tuple tensors(pad.attr("tensors"));
  const py::tuple style =
      py::make_tuple(pad.attr("value"), pad.attr("multiple_of"), pad.attr("side"));
  for (const py::handle item : tensors) {
    if (Py_TYPE(item.ptr()) == tensor_type_) {
      prefetch<sizeof(c10::TensorImpl)>(tensor_of(item.ptr()).unsafeGetTensorImpl());
    }
  }
  std::vector<ArrayView> items;
  items.reserve(tensors.size());
  for (const py::handle item : tensors) {
    if (const std::optional<ArrayView> view = view_of_item(item)) {
      items.push_back(*view);
      (Py_TYPE(item.ptr()) == tensor_type_ ? walk_.sources.tensors : walk_.sources.arrays)
          .push_back(py::reinterpret_borrow<py::object>(item));
    }
  }
  if (items.size() < tensors.size()) {
    const py::object target = hand_off_ ? py::none() : spec_->device;
    if (const py::object parts = call(hooks().open_deferred_pad, pad, target); !parts.is_none()) {
      visit_custom(pad, parts.cast<py::tuple>());
      return;
    }
  }
  give_empty_items_the_common_dtype(items);
  if (items.size() < tensors.size() || !Shaper::can_pad(items) ||
      route_of_host_array(items.front()) == Route::kOwnTo) {
    hand_off_ ? keep(pad.ptr()) : pad_plainly(tensors, style);
  } else if (hand_off_) {
    hand_off_pad(tensors, items, style);
  } else {
    shaper_.add_padded(items, dtype_for(items.front().dtype), style);
  }
}

void Walker::hand_off_pad(const py::tuple& tensors, std::span<const ArrayView> items,
                          const py::tuple& style) {
  Node& node = walk_.tree[current_];
  node.kind = NodeKind::kPad;
  node.children = static_cast<uint32_t>(items.size());
  node.object = style;
  for (size_t index = 0; index < items.size(); ++index) {
    const bool is_tensor = Py_TYPE(tensors[index].ptr()) == tensor_type_;
    add_node(nullptr).kind = is_tensor ? NodeKind::kTensor : NodeKind::kNumpy;
    walk_.leaves.add(items[index], spec_->options.pack, true).carried = true;
  }
}

void Walker::pad_plainly(const py::tuple& tensors, const py::tuple& style) {
  const py::tuple parts = call(hooks().pad_plainly, tensors, style);
  const at::TensorBase& values = tensor_of(parts[0].ptr());
  call(hooks().plan_padding, style, py::int_(values.dim() - 1),
       py::handle(object_of(values.scalar_type())),
       py::handle(object_of(dtype_for(values.scalar_type()))), py::bool_(false));
  if (values.is_cuda() && values.device() == spec_->destination.device) {
    walk_.moved.push_back(parts[0]);
  }
  // The parts' keys are our own, so neither `exclude` nor `dtype` may match them.
  const auto visit_part = [&](const py::object& part, const py::str& key) {
    const size_t node = walk_.tree.nodes().size();
    visit_node(part.ptr(), nullptr);
    walk_.tree[node].key = key;
  };
  shaper_.open_padded();
  const NamedDtype named = named_;
  visit_part(parts[0], padded_keys().values);
  named_ = c10::kLong;
  visit_part(parts[1], padded_keys().sizes);
  named_ = named;
  shaper_.add_side(style);
}

}  // namespace mtc
