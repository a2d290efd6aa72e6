#include "python/transfer/file_arrays.h"

#include <stdexcept>

#include "plan/limits.h"
#include "plan/strides.h"
#include "python/base/tensor_object.h"

namespace mtc {
namespace {

void add_leaf(LeafList& leaves, int64_t offset, c10::ScalarType dtype, const Dims& sizes) {
  if (sizes.size() > kMaxRank) {
    throw std::length_error("a tensor has more than the limit of 64 dimensions");
  }
  const Dims strides = row_major_strides(sizes);
  ArrayView view;
  view.file_offset = offset;
  view.dtype = dtype;
  view.element_size = static_cast<int64_t>(c10::elementSize(dtype));
  view.sizes = sizes;
  view.strides = strides;
  view.origin = Origin::kFile;
  view.known_dense = true;
  leaves.add(view, false, false);
}

bool can_fill(const at::TensorBase& tensor, c10::Device device) {
  return has_plain_storage(tensor) && tensor.device() == device && tensor.is_contiguous() &&
         (tensor.storage_offset() * tensor.itemsize()) + tensor.nbytes() <=
             tensor.storage().nbytes();
}

}  // namespace

Walk walk_file_arrays(const py::list& arrays) {
  Walk walk;
  Node& root = walk.tree.add(py::handle());
  root.kind = NodeKind::kList;
  root.children = arrays.size();
  for (const py::handle array : arrays) {
    const auto [offset, dtype, shape] = array.cast<std::tuple<int64_t, py::object, py::object>>();
    Dims sizes;
    for (const py::handle size : shape) {
      sizes.push_back(size.cast<int64_t>());
    }
    add_leaf(walk.leaves, offset, dtype_of(dtype.ptr()), sizes);
    walk.tree.add(py::handle()).kind = NodeKind::kTensor;
  }
  return walk;
}

Walk walk_file_places(const py::list& places, c10::Device device) {
  Walk walk;
  // The copy keeps its result, and so the tensors, until nothing writes to them.
  walk.tree.add(py::handle()).object = places;
  std::vector<std::byte*> addresses;
  for (const py::handle place : places) {
    const auto [offset, object] = place.cast<std::tuple<int64_t, py::object>>();
    if (!is_tensor_or_parameter(object.ptr()) || !can_fill(tensor_of(object.ptr()), device)) {
      throw std::invalid_argument("a file's bytes can only fill a row-major tensor on the target");
    }
    const at::TensorBase& tensor = tensor_of(object.ptr());
    add_leaf(walk.leaves, offset, c10::kByte, {static_cast<int64_t>(tensor.nbytes())});
    addresses.push_back(static_cast<std::byte*>(tensor.mutable_data_ptr()));
  }
  walk.output_memory = std::make_shared<CallersMemory>(std::move(addresses));
  return walk;
}

}  // namespace mtc
