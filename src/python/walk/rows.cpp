#include "python/walk/rows.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

#include "plan/limits.h"
#include "plan/strides.h"
#include "python/base/tensor_object.h"
#include "python/walk/array_views.h"

namespace mtc {
namespace {

bool is_plain_table(py::handle table, uint64_t last_row) {
  if (Py_TYPE(table.ptr()) != tensor_type()) {
    return false;
  }
  const at::TensorBase& tensor = tensor_of(table.ptr());
  if (!tensor.is_cpu() || !has_plain_storage(tensor) || tensor.requires_grad() ||
      tensor.dim() == 0 || std::cmp_greater(tensor.dim(), kMaxRank) ||
      std::cmp_less_equal(tensor.size(0), last_row)) {
    return false;
  }
  // Only a stack of four or five dimensions can come out channels-last.
  return tensor.dim() < 4 ||
         std::ranges::equal(tensor.strides(), row_major_strides(tensor.sizes()));
}

// Returns a negative number for an object that is no int.
int64_t number_of(PyObject* row) {
  int overflow = 0;
  return PyLong_CheckExact(row) != 0 ? PyLong_AsLongLongAndOverflow(row, &overflow) : -1;
}

std::vector<int64_t> numbers_in(py::handle rows) {
  if (!PyList_Check(rows.ptr())) {
    const py::buffer_info array = rows.cast<py::buffer>().request();
    if (!array.item_type_is_equivalent_to<int64_t>() ||
        array.strides != std::vector{array.itemsize}) {
      return {};
    }
    const auto* first = static_cast<const int64_t*>(array.ptr);
    return {first, first + array.size};
  }
  const auto list = rows.cast<py::list>();
  std::vector<int64_t> numbers;
  numbers.reserve(list.size());
  for (const py::handle row : list) {
    numbers.push_back(number_of(row.ptr()));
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
  // A negative row counts as past any end. minmax would mispredict a branch for every other pair.
  uint64_t last_row = 0;
  for (const int64_t row : *numbers) {
    last_row = std::max(last_row, static_cast<uint64_t>(row));
  }
  py::list batch;
  for (const py::handle table : tables) {
    if (!is_plain_table(table, last_row)) {
      return py::none();
    }
    batch.append(py::cast(Rows(py::reinterpret_borrow<py::object>(table), numbers)));
  }
  return batch;
}

py::object Rows::among(const py::list& chosen, py::handle rows) {
  std::vector<int64_t> numbers = numbers_in(rows);
  // Reading each int costs two cache misses. Two passes let the misses of different ints overlap.
  const std::span items(PySequence_Fast_ITEMS(chosen.ptr()), chosen.size());
  std::vector<PyObject*> picked(numbers.size());
  std::ranges::transform(numbers, picked.begin(), [&](int64_t row) {
    return static_cast<size_t>(row) < items.size() ? items[row] : Py_None;
  });
  for (const PyObject* item : picked) {
    __builtin_prefetch(item);
  }
  std::ranges::transform(picked, numbers.begin(), number_of);
  if (numbers.empty() || std::ranges::min(numbers) < 0) {
    return py::none();
  }
  return py::bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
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
