#include "python/file_arrays.h"

#include <stdexcept>

#include "plan/limits.h"
#include "plan/strides.h"
#include "python/tensor_object.h"

namespace mtc {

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
    if (sizes.size() > kMaxRank) {
      throw std::length_error("a tensor has more than the limit of 64 dimensions");
    }
    const Dims strides = row_major_strides(sizes);
    ArrayView view;
    view.file_offset = offset;
    view.dtype = dtype_of(dtype.ptr());
    view.element_size = static_cast<int64_t>(c10::elementSize(view.dtype));
    view.sizes = sizes;
    view.strides = strides;
    view.origin = Origin::kFile;
    view.known_dense = true;
    walk.leaves.add(view, false, false);
    walk.tree.add(py::handle()).kind = NodeKind::kTensor;
  }
  return walk;
}

}  // namespace mtc
