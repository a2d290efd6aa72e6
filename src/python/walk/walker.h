#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "device/trace.h"
#include "python/base/errors.h"
#include "python/base/tensor_object.h"
#include "python/walk/shaper.h"
#include "python/walk/treatments.h"

// The class behind the functions of walk.h. walker.cpp has its methods for containers, and the
// walk_*.cpp files have those for leaves, for a Pad, for deferred images and for a worker's block.

namespace mtc {

// Fetches an object into the CPU's cache. The object need not start on a cache line.
template <size_t kBytes>
void prefetch(const void* object) {
  const auto start = reinterpret_cast<uintptr_t>(object);
  for (size_t offset = 0; offset < kBytes + kCacheLine; offset += kCacheLine) {
    const uintptr_t address = start + std::min(offset, kBytes - 1);
    __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-int-to-ptr)
  }
}

enum class Purpose : uint8_t {
  kCopy,
  kHandOff,
  kRestore,  // Rebuilds a worker's batch as it was before the packing.
  kOutline,
};

class Walker {
 public:
  Walker(const Spec& spec, Purpose purpose)
      : spec_(&spec),
        hand_off_(purpose == Purpose::kHandOff),
        outlines_(purpose == Purpose::kOutline),
        shapes_(purpose == Purpose::kCopy),
        excludes_(!spec.exclude.empty()),
        reads_names_(shapes_ && spec.casts.has_names()) {}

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
      shaper_.finish();
    } catch (const std::exception&) {
      raise_at(walk_.tree.path_to(current_), std::current_exception());
    }
    if (reads_names_ && walk_.tally.packed + walk_.tally.large + walk_.tally.own_to > 0) {
      spec_->casts.warn_of_unmatched();
    }
    return std::move(walk_);
  }

  void visit(PyObject* object, PyObject* key) {
    reads_names_ ? visit_named(object, key) : visit_node(object, key);
  }
  void visit_block(BlockReader& block, Origin origin, const py::list& objects);

 private:
  struct Pending {
    size_t node;
    const c10::TensorImpl* tensor;
  };
  static constexpr size_t kMaxPending = 64;

  // A place in a worker's block.
  struct Cursor {
    BlockReader* block;
    std::span<const OutlineNode>* rest;
    Origin origin;
    PyObject* objects;

    const OutlineNode& next() const { return std::exchange(*rest, rest->subspan(1)).front(); }
    PyObject* object_at(uint32_t index) const {
      return index == kNoObject ? nullptr : PyList_GET_ITEM(objects, index);
    }
    ArrayView next_array() const {
      ArrayView view = block->next_array();
      view.origin = origin;
      return view;
    }
  };

  [[gnu::noinline]] void visit_named(PyObject* object, PyObject* key);
  void visit_node(PyObject* object, PyObject* key);

  // Visits a child of the node `parent`. In a batch that is a list or a tuple, `dtype` can name the
  // child by its position.
  template <typename Visit>
  void at_position(size_t parent, size_t position, Visit visit_child) {
    if (parent != 0 || !reads_names_ || !is_sequence(walk_.tree[0].kind)) {
      visit_child();
      return;
    }
    named_ = spec_->casts.under(py::int_(position).ptr(), std::nullopt);
    visit_child();
    named_.reset();
  }
  static bool is_sequence(NodeKind kind) {
    return kind == NodeKind::kList || kind == NodeKind::kTuple || kind == NodeKind::kNamedTuple;
  }

  void visit_from_block(const Cursor& cursor);
  void pad_from_block(const Cursor& cursor, uint32_t count, const py::tuple& style);

  Node& add_node(PyObject* key) {
    Node& node = walk_.tree.add(key);
    current_ = walk_.tree.nodes().size() - 1;
    return node;
  }

  // Reading a tensor is a chain of cache misses: object, TensorImpl, storage. Taking tensors in
  // groups, link by link, lets the misses overlap. A tensor that is to be cast is never deferred.
  void defer_tensor(PyObject* object);

  [[gnu::always_inline]] bool may_cast() const {
    return shapes_ && (named_ || spec_->casts.has_dtypes());
  }

  [[gnu::always_inline]] c10::ScalarType dtype_for(c10::ScalarType dtype) const {
    return may_cast() ? spec_->casts.of(dtype, named_) : dtype;
  }

  // Visits the deferred tensors. It must run before any other leaf is added, to keep the leaves in
  // order.
  [[gnu::noinline]] void visit_pending();

  void keep(PyObject* object) {
    walk_.tree[current_].object = py::reinterpret_borrow<py::object>(object);
  }

  void enter(PyObject* container, Py_ssize_t children);

  // A leaf's `.to()` or another thread can change a container in the middle of its walk.
  static void require_unchanged(bool unchanged);

  // `items` is a list or a tuple. `keys` is null, or a tuple of the same length.
  void visit_items(PyObject* container, const py::object& items, py::handle keys);
  void visit_dict(const py::object& dict);

  [[gnu::always_inline]] bool is_plain(const at::TensorBase& tensor) const {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const bool tracked = impl.autograd_meta() != nullptr && impl.requires_grad() &&
                         (hand_off_ || c10::GradMode::is_enabled());
    return has_plain_storage(tensor) && !tracked && std::cmp_less_equal(impl.dim(), kMaxRank) &&
           (!hand_off_ || impl.is_cpu());
  }

  void visit_tensor(py::object owner);
  [[gnu::noinline]] void visit_without_gaps(const py::object& tensor, bool reorder);
  Route route_of_special(const at::TensorBase& tensor) const;
  Route route_of_host_array(const ArrayView& view) const;
  void visit_numpy(py::object array);
  void visit_rows(py::object object);

  // The result is empty for an item that the engine cannot read.
  std::optional<ArrayView> view_of_item(py::handle item);
  void visit_pad(const py::object& pad);

  // Adds a Pad's items to a worker's block, laid out as they will be on the GPU.
  void hand_off_pad(const py::tuple& tensors, std::span<const ArrayView> items,
                    const py::tuple& style);
  void pad_plainly(const py::tuple& tensors, const py::tuple& style);
  void visit_images(const py::object& tensor);
  void images_from_block(const Cursor& cursor, uint32_t blobs, const py::object& description);
  void add_rendered(const py::object& description);
  [[gnu::noinline]] bool visit_record(const py::object& object, const Treatments::Entry& entry);
  [[gnu::noinline]] void visit_other(py::object object, const Treatments::Entry& entry);
  void visit_custom(const py::object& container, const py::tuple& parts);
  [[gnu::noinline]] void leave_or_move(PyObject* object, Route route);

  // Whether the leaf's `.to()` need not block: PyTorch then copies its bytes to pinned memory, and
  // does nothing else.
  bool note_plain_download(PyObject* object);
  void add_leaf(const ArrayView& view, Route route, NodeKind kind, bool row_major);
  // Returns false if the array is still to be added, as it is.
  [[gnu::noinline]] bool add_cast(const ArrayView& view, bool row_major);

  const Spec* spec_;
  bool hand_off_;
  bool outlines_;
  // Whether this walk applies casts and pads.
  bool shapes_;
  bool excludes_;
  bool reads_names_;
  NamedDtype named_;
  PyTypeObject* tensor_type_ = tensor_type();
  Treatments treatments_{spec_->classify ? spec_->classify : hooks().classify, hand_off_};
  c10::SmallVector<PyObject*, 16> parents_;
  c10::SmallVector<Pending, kMaxPending> pending_;
  // The Python object that numbers the blobs of deferred images. It is null until one is met.
  py::object batchs_blobs_;
  // The node being visited, and the one to blame for an error.
  size_t current_ = 0;
  Walk walk_;
  Shaper shaper_{*spec_, walk_};
};

}  // namespace mtc
