#include "python/walk/array_views.h"

#include <pybind11/numpy.h>

#include <array>
#include <bit>
#include <stdexcept>

namespace mtc {
namespace {

using c10::ScalarType;

ScalarType torch_dtype(char kind, size_t item_size) {
  constexpr ScalarType kNone = ScalarType::Undefined;
  using BySize = std::array<ScalarType, 5>;  // 1, 2, 4, 8 and 16 bytes
  if (!std::has_single_bit(item_size) || item_size > 16) {
    return kNone;
  }
  const size_t size = std::countr_zero(item_size);
  switch (kind) {
    case 'b':
      return ScalarType::Bool;
    case 'i':
      return BySize{ScalarType::Char, ScalarType::Short, ScalarType::Int, ScalarType::Long, kNone}
          .at(size);
    case 'u':
      return BySize{ScalarType::Byte, ScalarType::UInt16, ScalarType::UInt32, ScalarType::UInt64,
                    kNone}
          .at(size);
    case 'f':
      return BySize{kNone, ScalarType::Half, ScalarType::Float, ScalarType::Double, kNone}.at(size);
    case 'c':
      return BySize{kNone, kNone, kNone, ScalarType::ComplexFloat, ScalarType::ComplexDouble}.at(
          size);
    default:
      return kNone;
  }
}

}  // namespace

ArrayView view_of_tensor(const at::TensorBase& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  ArrayView view;
  view.dtype = tensor.scalar_type();
  view.sizes = impl.sizes();
  view.strides = impl.strides();
  view.element_size = static_cast<int64_t>(impl.dtype().itemsize());
  view.known_row_major = impl.is_contiguous();
  view.known_dense = view.known_row_major || impl.is_non_overlapping_and_dense();
  if (impl.is_cuda()) {
    view.origin = Origin::kDevice;
    view.device = impl.device().index();
  }
  if (impl.numel() == 0) {
    return view;
  }
  int64_t extent = impl.numel();
  if (!view.known_dense) {
    extent = 1;
    for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
      extent += (view.sizes[dim] - 1) * view.strides[dim];
    }
  }
  const c10::Storage& storage = impl.storage();
  const int64_t start = impl.storage_offset() * view.element_size;
  if (start + (extent * view.element_size) > static_cast<int64_t>(storage.nbytes())) {
    throw std::invalid_argument("the tensor's storage is too small for its shape; was it freed?");
  }
  view.data = static_cast<const std::byte*>(storage.data()) + start;
  return view;
}

std::optional<ArrayView> view_of_numpy(py::handle array) {
  constexpr char kForeignOrder = std::endian::native == std::endian::little ? '>' : '<';
  const auto numpy = py::reinterpret_borrow<py::array>(array);
  const py::dtype dtype = numpy.dtype();
  ArrayView view;
  view.dtype = torch_dtype(dtype.kind(), dtype.itemsize());
  if (view.dtype == ScalarType::Undefined || dtype.num() > py::detail::npy_api::NPY_VOID_ + 3) {
    return std::nullopt;  // Past float16, the last built-in type, a kind's letter means nothing.
  }
  const auto rank = static_cast<size_t>(numpy.ndim());
  view.data = static_cast<const std::byte*>(numpy.data());
  view.sizes = {numpy.shape(), rank};
  view.strides = {numpy.strides(), rank};
  view.element_size = dtype.itemsize();
  view.strides_in_bytes = true;
  view.byte_swapped = dtype.byteorder() == kForeignOrder;
  return view;
}

bool is_fortran_ordered(py::handle array) {
  return (py::reinterpret_borrow<py::array>(array).flags() & py::array::f_style) != 0;
}

}  // namespace mtc
