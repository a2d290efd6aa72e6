#include "python/walker.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "device/trace.h"
#include "plan/limits.h"
#include "plan/strides.h"
#include "python/array_views.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/rows.h"
#include "python/scalars.h"
#include "python/tensor_object.h"
#include "python/treatments.h"

namespace mtc {
namespace {

// The object need not start on a cache line.
template <size_t kBytes>
void prefetch(const void* object) {
  const auto start = reinterpret_cast<uintptr_t>(object);
  for (size_t offset = 0; offset < kBytes + kCacheLine; offset += kCacheLine) {
    const uintptr_t address = start + std::min(offset, kBytes - 1);
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-int-to-ptr)
  }
}

class Walker {
 public:
  Walker(const Spec& spec, bool hand_off)
      : spec_(&spec), hand_off_(hand_off), excludes_(!spec.exclude.empty()) {}

  template <typename Visit>
  Walk run(Visit visit) && {
    constexpr size_t kTypicalLeaves = 600;
    const TraceRange range("mtc_loader::walk");
    walk_.tree.reserve(2 * kTypicalLeaves);
    walk_.leaves.reserve(kTypicalLeaves);
    walk_.sources.tensors.reserve(kTypicalLeaves);
    try {
      visit(*this);
      visit_pending();
    } catch (const std::exception&) {
      raise_at(walk_.tree.path_to(current_), std::current_exception());
    }
    return std::move(walk_);
  }

  void visit(PyObject* object, PyObject* key) {
    Node& node = add_node(key);
    const PyTypeObject* type = Py_TYPE(object);
    if (excludes_ && key != nullptr && spec_->exclude.contains(py::handle(key))) {
      node.kind = NodeKind::kExcluded;
      keep(object);
    } else if (type == tensor_type_) {
      node.object = py::reinterpret_borrow<py::object>(object);
      defer_tensor(object);
    } else if (is_builtin_scalar(object)) {
      node.object = py::reinterpret_borrow<py::object>(object);
    } else if (type == &PyDict_Type) {
      visit_dict(py::reinterpret_borrow<py::object>(object));
    } else if (type == &PyList_Type || type == &PyTuple_Type) {
      node.kind = type == &PyList_Type ? NodeKind::kList : NodeKind::kTuple;
      visit_items(object, py::reinterpret_borrow<py::object>(object), py::handle());
    } else {
      auto other = py::reinterpret_borrow<py::object>(object);
      const Treatments::Way& way = treatments_.of(Py_TYPE(object));
      if (way.record == nullptr || !visit_record(other, way)) {
        visit_pending();
        visit_other(std::move(other), way);
      }
    }
  }

  void visit_block(BlockReader& block, Origin origin, const py::list& objects, bool move_objects) {
    const auto object_at = [&](uint32_t index) {
      return index == kNoObject ? nullptr : PyList_GET_ITEM(objects.ptr(), index);
    };
    for (const OutlineNode& outline : block.outline()) {
      const auto kind = static_cast<NodeKind>(outline.kind);
      const bool moves = kind == NodeKind::kObject && move_objects;
      auto object = py::reinterpret_borrow<py::object>(object_at(outline.object));
      if (spec_->pins && (kind == NodeKind::kObject || kind == NodeKind::kExcluded) &&
          !is_builtin_scalar(object.ptr())) {
        object = call(hooks().pin, object, py::bool_(moves));
      }
      if (moves) {
        visit(object.ptr(), object_at(outline.key));
        continue;
      }
      visit_pending();
      Node& node = add_node(object_at(outline.key));
      node.kind = kind;
      node.children = outline.children;
      keep(object.ptr());
      if (is_array(kind)) {
        ArrayView view = block.next_array();
        view.origin = origin;
        add_leaf(view, route_of_host_array(view), kind, spec_->options.contiguous);
      }
    }
  }

 private:
  struct Pending {
    size_t node;
    const c10::TensorImpl* tensor;
  };
  static constexpr size_t kMaxPending = 64;

  Node& add_node(PyObject* key) {
    Node& node = walk_.tree.add(key);
    current_ = walk_.tree.nodes().size() - 1;
    return node;
  }

  // Reading a tensor is a chain of cache misses: object, TensorImpl, storage. Taking tensors in
  // groups, link by link, lets the misses overlap.
  void defer_tensor(PyObject* object) {
    const c10::TensorImpl* tensor = tensor_of(object).unsafeGetTensorImpl();
    prefetch<sizeof(c10::TensorImpl)>(tensor);
    pending_.push_back({.node = current_, .tensor = tensor});
    if (pending_.size() == kMaxPending) {
      visit_pending();
    }
  }

  // Comes before any other leaf is added, which keeps the leaves in order.
  void visit_pending() {
    for (const Pending& pending : pending_) {
      prefetch<kCacheLine>(pending.tensor->unsafe_storage().unsafeGetStorageImpl());
    }
    const size_t resume = current_;
    for (const Pending& pending : pending_) {
      current_ = pending.node;
      visit_tensor(std::move(walk_.tree[current_].object));
    }
    current_ = resume;
    pending_.clear();
  }

  void keep(PyObject* object) {
    walk_.tree[current_].object = py::reinterpret_borrow<py::object>(object);
  }

  void enter(PyObject* container, Py_ssize_t children) {
    // A cycle goes deep at once, so shallow levels can skip the search.
    constexpr size_t kShallow = 4;
    if (parents_.size() >= kShallow && std::ranges::find(parents_, container) != parents_.end()) {
      throw std::invalid_argument("this container holds itself");
    }
    if (parents_.size() >= kMaxNesting) {
      throw std::length_error("the batch is nested deeper than the limit of 1,000 levels");
    }
    parents_.push_back(container);
    walk_.tree[current_].children = static_cast<uint32_t>(std::min<size_t>(children, kMaxNodes));
  }

  // A leaf's `.to()` or another thread can change a container in the middle of its walk.
  static void require_unchanged(bool unchanged) {
    if (!unchanged) {
      throw std::runtime_error("its container changed size while it was being read");
    }
  }

  // `items` is a list or a tuple. `keys` is null, or a tuple of the same length.
  void visit_items(PyObject* container, const py::object& items, py::handle keys) {
    constexpr Py_ssize_t kLookAhead = 8;
    const Py_ssize_t count = Py_SIZE(items.ptr());
    enter(container, count);
    for (Py_ssize_t index = 0, ahead = 0; index < count; ++index) {
      for (; ahead < std::min(index + kLookAhead, count); ++ahead) {
        __builtin_prefetch(PySequence_Fast_GET_ITEM(items.ptr(), ahead));
      }
      visit(PySequence_Fast_GET_ITEM(items.ptr(), index),
            keys ? PyTuple_GET_ITEM(keys.ptr(), index) : nullptr);
      require_unchanged(Py_SIZE(items.ptr()) == count);
    }
    parents_.pop_back();
  }

  void visit_dict(const py::object& dict) {
    const Py_ssize_t count = PyDict_GET_SIZE(dict.ptr());
    walk_.tree[current_].kind = NodeKind::kDict;
    enter(dict.ptr(), count);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t position = 0;
    for (Py_ssize_t index = 0; index < count; ++index) {
      require_unchanged(PyDict_Next(dict.ptr(), &position, &key, &value) != 0);
      visit(value, key);
      require_unchanged(PyDict_GET_SIZE(dict.ptr()) == count);
    }
    parents_.pop_back();
  }

  void visit_tensor(py::object owner) {
    PyObject* object = owner.ptr();
    const at::TensorBase& tensor = tensor_of(object);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const bool tracked = impl.autograd_meta() != nullptr && impl.requires_grad() &&
                         (hand_off_ || c10::GradMode::is_enabled());
    if (!has_plain_storage(tensor) || tracked || std::cmp_greater(impl.dim(), kMaxRank) ||
        (hand_off_ && !impl.is_cpu())) {
      leave_or_move(object, route_of_special(tensor));
      return;
    }
    const ArrayView view = view_of_tensor(tensor);
    const bool reorder = spec_->options.contiguous && !view.known_row_major;
    const LeafFacts facts{.device = impl.device(),
                          .bytes = std::min(impl.numel(), kMaxLeafBytes) * view.element_size,
                          .must_convert = reorder || hand_off_};
    const Route route = choose_route(facts, spec_->destination, spec_->options);
    if (route == Route::kUntouched || route == Route::kOwnTo) {
      leave_or_move(object, route);
    } else if (view.origin == Origin::kDevice && (reorder || !view.known_dense)) {
      // The copy engines move plain ranges, so the GPU first closes the gaps.
      visit_tensor(call(owner.attr(reorder ? "contiguous" : "clone")));
    } else {
      add_leaf(view, route, NodeKind::kTensor, reorder && !hand_off_);
      walk_.sources.tensors.push_back(std::move(owner));
    }
  }

  Route route_of_special(const at::TensorBase& tensor) const {
    const LeafFacts facts{
        .device = tensor.device(), .plain = false, .must_convert = spec_->options.contiguous};
    return choose_route(facts, spec_->destination, spec_->options);
  }

  Route route_of_host_array(const ArrayView& view) const {
    const LeafFacts facts{.bytes = byte_count(view.sizes, view.element_size), .must_convert = true};
    return choose_route(facts, spec_->destination, spec_->options);
  }

  void visit_numpy(py::object array) {
    const std::optional<ArrayView> view =
        spec_->convert_numpy ? view_of_numpy(array) : std::nullopt;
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

  void visit_rows(py::object object) {
    const auto& rows = object.cast<const Rows&>();
    const ArrayView view = rows.view();
    add_leaf(view, route_of_host_array(view), NodeKind::kTensor, true);
    walk_.sources.tensors.push_back(rows.table());
    walk_.sources.arrays.push_back(std::move(object));
  }

  bool visit_record(const py::object& object, const Treatments::Way& way) {
    Record::Children children;
    if (!way.record->open(object.ptr(), children)) {
      return false;
    }
    Node& node = walk_.tree[current_];
    node.kind = way.record->kind;
    if (has_object(node.kind)) {
      node.object = way.type;
    }
    enter(object.ptr(), std::ssize(children));
    for (const auto& [key, value] : children) {
      visit(value.ptr(), key.ptr());
    }
    parents_.pop_back();
    return true;
  }

  void visit_other(py::object object, const Treatments::Way& way) {
    if (way.is_numpy) {
      visit_numpy(std::move(object));
      return;
    }
    if (way.is_rows) {
      visit_rows(std::move(object));
      return;
    }
    py::object treatment = way.treatment;
    if (!hand_off_ && PyObject_TypeCheck(object.ptr(), tensor_type_) != 0 &&
        route_of_special(tensor_of(object.ptr())) == Route::kUntouched) {
      leave_or_move(object.ptr(), Route::kUntouched);
      return;
    }
    if (PyCallable_Check(treatment.ptr()) != 0) {
      treatment = call(treatment, object);
    }
    if (py::isinstance<py::tuple>(treatment)) {
      visit_custom(object, treatment.cast<py::tuple>());
    } else if (treatment.cast<Treatment>() == Treatment::kOwnTo) {
      leave_or_move(object.ptr(), Route::kOwnTo);
    } else {
      keep(object.ptr());
    }
  }

  void visit_custom(const py::object& container, const py::tuple& parts) {
    const py::tuple children(parts[0]);
    const py::object keys = parts[1].is_none() ? py::object() : py::tuple(parts[1]);
    if (keys && py::len(keys) != children.size()) {
      throw std::invalid_argument("the container has not as many keys as children");
    }
    walk_.tree[current_].kind = NodeKind::kCustom;
    walk_.tree[current_].object = parts[2];
    visit_items(container.ptr(), children, keys);
  }

  void leave_or_move(PyObject* object, Route route) {
    keep(object);
    if (route == Route::kUntouched || hand_off_) {
      return;
    }
    py::object moved =
        call(hooks().move, py::handle(object), spec_->device,
             py::bool_(spec_->destination.always_copy), py::bool_(spec_->options.contiguous),
             py::bool_(spec_->pins), py::bool_(note_plain_download(object)));
    walk_.tree[current_].object = moved;
    walk_.moved.push_back(std::move(moved));
    ++walk_.tally.own_to;
    walk_.tally.own_to_types.emplace(Py_TYPE(object)->tp_name);
  }

  // Whether the leaf's `.to()` need not block: PyTorch then copies its bytes to pinned memory, and
  // does nothing else.
  bool note_plain_download(PyObject* object) {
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

  void add_leaf(const ArrayView& view, Route route, NodeKind kind, bool row_major) {
    const bool packed = route == Route::kPacked;
    walk_.leaves.add(view, packed, row_major);
    walk_.tree[current_].kind = kind;
    ++(packed ? walk_.tally.packed : walk_.tally.large);
    walk_.tally.bytes += walk_.leaves[walk_.leaves.size() - 1].bytes;
  }

  const Spec* spec_;
  bool hand_off_;
  bool excludes_;
  PyTypeObject* tensor_type_ = tensor_type();
  Treatments treatments_{hand_off_};
  c10::SmallVector<PyObject*, 16> parents_;
  c10::SmallVector<Pending, kMaxPending> pending_;
  // The node being visited, and the one to blame for an error.
  size_t current_ = 0;
  Walk walk_;
};

}  // namespace

Walk walk_batch(py::handle batch, const Spec& spec) {
  return Walker(spec, false).run([&](Walker& walker) { walker.visit(batch.ptr(), nullptr); });
}

Walk walk_for_hand_off(py::handle batch, const Spec& spec) {
  return Walker(spec, true).run([&](Walker& walker) { walker.visit(batch.ptr(), nullptr); });
}

Walk walk_block(BlockReader block, Origin origin, const py::list& objects, const Spec& spec,
                bool move_objects) {
  return Walker(spec, false).run([&](Walker& walker) {
    walker.visit_block(block, origin, objects, move_objects);
  });
}

}  // namespace mtc
