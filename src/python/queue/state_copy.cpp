#include "python/queue/state_copy.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <span>
#include <utility>

#include "python/base/gil.h"
#include "python/base/scalars.h"

namespace mtc {
namespace {

std::span<PyObject*> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), static_cast<size_t>(Py_SIZE(sequence.ptr()))};
}

bool same_entries(py::handle dict, py::handle other) {
  std::pair<PyObject*, PyObject*> entry;
  std::pair<PyObject*, PyObject*> other_entry;
  Py_ssize_t position = 0;
  Py_ssize_t other_position = 0;
  while (PyDict_Next(dict.ptr(), &position, &entry.first, &entry.second) != 0) {
    if (PyDict_Next(other.ptr(), &other_position, &other_entry.first, &other_entry.second) == 0 ||
        entry != other_entry) {
      return false;
    }
  }
  return PyDict_GET_SIZE(dict.ptr()) == PyDict_GET_SIZE(other.ptr());
}

bool is_set_of_scalars(py::handle value) {
  if (!PyAnySet_CheckExact(value.ptr())) {
    return false;
  }
  const py::object items = checked(PySequence_List(value.ptr()));
  return std::ranges::all_of(items_of(items), is_builtin_scalar);
}

// A copy holds no mutable object of the source's. So an object that is in both is immutable, and
// comparing addresses is enough to show that a container has not changed.
class StateCopier {
 public:
  explicit StateCopier(py::handle copy_other) : copy_other_(copy_other) {}

  py::object copy(py::handle value, py::handle earlier, int depth) {
    constexpr int kDeepest = 100;
    if (value.is(earlier) || is_builtin_scalar(value.ptr())) {
      return py::reinterpret_borrow<py::object>(value);
    }
    if (depth > kDeepest) {
      PyErr_SetString(PyExc_RecursionError, "the state is nested too deeply");
      throw py::error_already_set();
    }
    const py::object id = checked(PyLong_FromVoidPtr(value.ptr()));
    if (PyObject* known = PyDict_GetItem(memo_.ptr(), id.ptr())) {
      return py::reinterpret_borrow<py::object>(known);
    }
    // One object of the earlier copy must not stand in for two of the source's.
    if (Py_TYPE(earlier.ptr()) != Py_TYPE(value.ptr()) || !used_.insert(earlier.ptr()).second) {
      earlier = Py_None;
    }
    visited_.append(value);  // This keeps the value's id from being reused.
    py::object result = copy_new(value, earlier, depth + 1);
    memo_[id] = result;
    return result;
  }

 private:
  py::object copy_new(py::handle value, py::handle earlier, int depth) {
    if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
      return copy_sequence(value, earlier, depth);
    }
    if (PyDict_CheckExact(value.ptr())) {
      return copy_dict(value, earlier, depth);
    }
    if (is_set_of_scalars(value)) {
      return call(value.attr("copy"));
    }
    return call(copy_other_, value, earlier, memo_);
  }

  py::object copy_sequence(py::handle value, py::handle earlier, int depth) {
    const std::span<PyObject*> before =
        earlier.is_none() ? std::span<PyObject*>() : items_of(earlier);
    if (!earlier.is_none() && std::ranges::equal(items_of(value), before)) {
      return py::reinterpret_borrow<py::object>(earlier);
    }
    py::object list = checked(PySequence_List(value.ptr()));
    const std::span<PyObject*> items = items_of(list);
    for (size_t index = 0; index < items.size(); ++index) {
      if (!is_builtin_scalar(items[index])) {
        py::object item =
            copy(items[index], index < before.size() ? before[index] : Py_None, depth);
        Py_DECREF(std::exchange(items[index], item.release().ptr()));
      }
    }
    return PyList_CheckExact(value.ptr()) ? list : checked(PyList_AsTuple(list.ptr()));
  }

  py::object copy_dict(py::handle value, py::handle earlier, int depth) {
    if (!earlier.is_none() && same_entries(value, earlier)) {
      return py::reinterpret_borrow<py::object>(earlier);
    }
    py::dict result;
    const py::dict entries(checked(PyDict_Copy(value.ptr())));
    for (const auto& [key, item] : entries) {
      PyObject* before = earlier.is_none() ? nullptr : PyDict_GetItem(earlier.ptr(), key.ptr());
      result[copy(key, Py_None, depth)] = copy(item, before == nullptr ? Py_None : before, depth);
    }
    return result;
  }

  py::handle copy_other_;
  py::dict memo_;
  py::list visited_;
  ska::flat_hash_set<PyObject*> used_;
};

}  // namespace

py::object copy_state(py::handle state, py::handle earlier, py::handle copy_other) {
  return StateCopier(copy_other).copy(state, earlier, 0);
}

}  // namespace mtc
