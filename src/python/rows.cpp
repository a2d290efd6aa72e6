#include "python/rows.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "plan/limits.h"
#include "plan/strides.h"
#include "python/array_views.h"
#include "python/tensor_object.h"

namespace mtc {
namespace {

bool is_plain_table(py::handle table, int64_t last_row) {
  if (Py_TYPE(table.ptr()) != tensor_type()) {
    return false;
  }
  const at::TensorBase& tensor = tensor_of(table.ptr());
  if (!tensor.is_cpu() || !has_plain_storage(tensor) || tensor.requires_grad() ||
      tensor.dim() == 0 || std::cmp_greater(tensor.dim(), kMaxRank) || tensor.size(0) <= last_row) {
    return false;
  }
  // Only a stack of four or five dimensions can come out channels-last.
  return tensor.dim() < 4 ||
         std::ranges::equal(tensor.strides(), row_major_strides(tensor.sizes()));
}

// What is no plain number becomes a negative one, or leaves the result empty.
std::vector<int64_t> numbers_in(py::handle rows) {
  std::vector<int64_t> numbers;
  if (PyList_CheckExact(rows.ptr()) != 0) {
    numbers.reserve(py::len(rows));
    for (const py::handle row : py::reinterpret_borrow<py::list>(rows)) {
      int overflow = 0;
      const bool is_int = PyLong_CheckExact(row.ptr()) != 0;
      numbers.push_back(is_int ? PyLong_AsLongLongAndOverflow(row.ptr(), &overflow) : -1);
    }
    return numbers;
  }
  const py::buffer_info buffer = py::reinterpret_borrow<py::buffer>(rows).request();
  if (buffer.ndim == 1 && buffer.size > 0 && buffer.item_type_is_equivalent_to<int64_t>() &&
      buffer.strides[0] == buffer.itemsize) {
    numbers.resize(buffer.size);
    std::memcpy(numbers.data(), buffer.ptr, buffer.size * sizeof(int64_t));
  }
  return numbers;
}

}  // namespace

Rows::Rows(py::object table, std::shared_ptr<const std::vector<int64_t>> rows)
    : table_(std::move(table)),
      rows_(std::move(rows)),
      table_sizes_(tensor_of(table_.ptr()).sizes().vec()),
      sizes_(table_sizes_) {
  sizes_[0] = std::ssize(*rows_);
}

py::object Rows::of(const py::tuple& tables, py::handle rows) {
  const auto numbers = std::make_shared<const std::vector<int64_t>>(numbers_in(rows));
  if (numbers->empty() || tables.empty()) {
    return py::none();
  }
  const auto [first_row, last_row] = std::ranges::minmax(*numbers);
  py::list batch;
  for (const py::handle table : tables) {
    if (first_row < 0 || !is_plain_table(table, last_row)) {
      return py::none();
    }
    batch.append(py::cast(Rows(py::reinterpret_borrow<py::object>(table), numbers)));
  }
  return batch;
}

ArrayView Rows::view() const {
  const at::TensorBase& tensor = tensor_of(table_.ptr());
  if (!tensor.is_cpu() || !tensor.sizes().equals(table_sizes_)) {
    throw std::runtime_error("the dataset's tensor changed while its rows were being read");
  }
  ArrayView view = view_of_tensor(tensor);
  view.sizes = sizes_;
  view.rows = rows_->data();
  view.known_dense = false;
  view.known_row_major = false;
  return view;
}

}  // namespace mtc
