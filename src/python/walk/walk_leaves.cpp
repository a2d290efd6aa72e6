// What the walk does with tensors, arrays and leaves that move themselves.

#include "plan/cast.h"
#include "plan/strides.h"
#include "python/base/gil.h"
#include "python/walk/array_views.h"
#include "python/walk/rows.h"
#include "python/walk/walker.h"

namespace mtc {

void Walker::defer_tensor(PyObject* object) {
  const c10::TensorImpl* tensor = tensor_of(object).unsafeGetTensorImpl();
  prefetch<sizeof(c10::TensorImpl)>(tensor);
  pending_.push_back({.node = current_, .tensor = tensor});
  if (pending_.size() == kMaxPending) {
    visit_pending();
  }
}

[[gnu::flatten]] void Walker::visit_pending() {
  for (const Pending& pending : pending_) {
    prefetch<kCacheLine>(pending.tensor->unsafe_storage().unsafeGetStorageImpl());
  }
  const size_t resume = current_;
  const NamedDtype named = std::exchange(named_, std::nullopt);
  for (const Pending& pending : pending_) {
    current_ = pending.node;
    visit_tensor(std::move(walk_.tree[current_].object));
  }
  current_ = resume;
  named_ = named;
  pending_.clear();
}

void Walker::visit_tensor(py::object owner) {
  PyObject* object = owner.ptr();
  const at::TensorBase& tensor = tensor_of(object);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // A worker leaves the dataset's shared memory unpacked, so the batch shows the step's writes.
  if (!is_plain(tensor) || (hand_off_ && is_in_foreign_shared_memory(tensor))) {
    leave_or_move(object, route_of_special(tensor));
    return;
  }
  const ArrayView view = view_of_tensor(tensor);
  const bool reorder = spec_->options.contiguous && !view.known_row_major;
  const LeafFacts facts{
      .device = impl.device(),
      .bytes = std::min(impl.numel(), kMaxLeafBytes) * view.element_size,
      .must_convert = reorder || hand_off_ || dtype_for(view.dtype) != view.dtype};
  const Route route = choose_route(facts, spec_->destination, spec_->options);
  if (route == Route::kUntouched || route == Route::kOwnTo) {
    leave_or_move(object, route);
  } else if (view.origin == Origin::kDevice && (reorder || !view.known_dense)) {
    visit_without_gaps(owner, reorder);
  } else {
    add_leaf(view, route, NodeKind::kTensor, reorder && !hand_off_);
    walk_.sources.tensors.push_back(std::move(owner));
  }
}

// The copy engines move plain ranges, so the GPU first closes the gaps.
void Walker::visit_without_gaps(const py::object& tensor, bool reorder) {
  visit_tensor(call(tensor.attr(reorder ? "contiguous" : "clone")));
}

Route Walker::route_of_special(const at::TensorBase& tensor) const {
  const LeafFacts facts{
      .device = tensor.device(), .plain = false, .must_convert = spec_->options.contiguous};
  return choose_route(facts, spec_->destination, spec_->options);
}

Route Walker::route_of_host_array(const ArrayView& view) const {
  const LeafFacts facts{.bytes = byte_count(view.sizes, view.element_size), .must_convert = true};
  return choose_route(facts, spec_->destination, spec_->options);
}

void Walker::visit_numpy(py::object array) {
  const std::optional<ArrayView> view = spec_->convert_numpy ? view_of_numpy(array) : std::nullopt;
  if (!view || (hand_off_ && view->byte_swapped)) {
    keep(array.ptr());
    return;
  }
  const Route route = route_of_host_array(*view);
  if (route == Route::kOwnTo) {
    leave_or_move(array.ptr(), route);
    return;
  }
  // From a worker, an array arrives in the order that pickling would give it.
  const bool row_major = hand_off_ ? !is_fortran_ordered(array) : spec_->options.contiguous;
  add_leaf(*view, route, NodeKind::kNumpy, row_major);
  walk_.sources.arrays.push_back(std::move(array));
}

void Walker::visit_rows(py::object object) {
  const auto& rows = object.cast<const Rows&>();
  const ArrayView view = rows.view();
  add_leaf(view, route_of_host_array(view), NodeKind::kTensor, true);
  walk_.sources.tensors.push_back(rows.table());
  walk_.sources.arrays.push_back(std::move(object));
}

void Walker::leave_or_move(PyObject* object, Route route) {
  keep(object);
  if (hand_off_ || outlines_) {
    return;
  }
  const bool casts = may_cast() && PyObject_TypeCheck(object, tensor_type_) != 0 &&
                     dtype_for(tensor_of(object).scalar_type()) != tensor_of(object).scalar_type();
  if (route == Route::kUntouched && !casts) {
    return;
  }
  py::object moved =
      call(hooks().move, py::handle(object), spec_->device,
           py::bool_(spec_->destination.always_copy), py::bool_(spec_->options.contiguous),
           py::bool_(spec_->pins), py::bool_(!casts && note_plain_download(object)));
  if (may_cast() && PyObject_TypeCheck(moved.ptr(), tensor_type_) != 0) {
    const c10::ScalarType dtype = dtype_for(tensor_of(moved.ptr()).scalar_type());
    moved = call(moved.attr("to"), py::handle(object_of(dtype)));
  }
  walk_.tree[current_].object = moved;
  walk_.moved.push_back(std::move(moved));
  ++walk_.tally.own_to;
  walk_.tally.own_to_types.emplace(Py_TYPE(object)->tp_name);
}

bool Walker::note_plain_download(PyObject* object) {
  if (!spec_->destination.device.is_cpu() || !spec_->options.pinned_staging ||
      !is_tensor_or_parameter(object)) {
    return false;
  }
  const at::TensorBase& tensor = tensor_of(object);
  if (!tensor.is_cuda() || !has_plain_storage(tensor)) {
    return false;
  }
  if (std::ranges::count(walk_.downloading, tensor.device().index()) == 0) {
    walk_.downloading.push_back(tensor.device().index());
  }
  return true;
}

bool Walker::add_cast(const ArrayView& view, bool row_major) {
  const c10::ScalarType dtype = dtype_for(view.dtype);
  // A worker's large tensor is cast on the GPU, since a cast on the CPU bars an early upload.
  const bool is_uploaded_whole = view.origin == Origin::kBlock &&
                                 spec_->destination.device.is_cuda() &&
                                 std::cmp_less_equal(c10::elementSize(dtype), view.element_size) &&
                                 byte_count(view.sizes, view.element_size) > kMaxPackedLeafBytes;
  if (view.origin != Origin::kDevice && can_cast(view.dtype, dtype) && !is_uploaded_whole) {
    shaper_.add_cast(view, dtype, row_major);
    return true;
  }
  shaper_.cast_late(dtype);
  ++current_;
  return false;
}

void Walker::add_leaf(const ArrayView& view, Route route, NodeKind kind, bool row_major) {
  if (dtype_for(view.dtype) != view.dtype && add_cast(view, row_major)) {
    return;
  }
  const bool packed = route == Route::kPacked;
  walk_.tally.bytes += walk_.leaves.add(view, packed, row_major).bytes;
  walk_.tree[current_].kind = kind;
  ++(packed ? walk_.tally.packed : walk_.tally.large);
}

}  // namespace mtc
