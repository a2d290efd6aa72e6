#include "python/walk/contiguity.h"

#include <algorithm>
#include <span>

#include "python/base/tensor_object.h"

namespace mtc {
namespace {

bool has_format(const c10::TensorImpl& tensor, c10::MemoryFormat format) {
  using c10::MemoryFormat;
  if (tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage() ||
      tensor.is_nested()) {
    return false;
  }
  if (format == MemoryFormat::Contiguous) {
    return tensor.is_contiguous();
  }
  const bool any = format == MemoryFormat::Preserve;
  if (any && tensor.is_contiguous()) {
    return true;
  }
  if (tensor.dim() == 4 && (any || format == MemoryFormat::ChannelsLast)) {
    return tensor.is_contiguous(MemoryFormat::ChannelsLast);
  }
  if (tensor.dim() == 5 && (any || format == MemoryFormat::ChannelsLast3d)) {
    return tensor.is_contiguous(MemoryFormat::ChannelsLast3d);
  }
  return tensor.is_contiguous();
}

// `budget` bounds the levels, which leaves cycles and deep nesting to Python's clearer errors.
bool is_fine(const ContiguityCheck& check, PyObject* object, int budget) {
  PyTypeObject* type = Py_TYPE(object);
  if (PyObject_TypeCheck(object, tensor_type()) != 0) {
    return has_format(*tensor_of(object).unsafeGetTensorImpl(), check.format);
  }
  if (type == &PyList_Type || type == &PyTuple_Type) {
    const std::span items(PySequence_Fast_ITEMS(object), Py_SIZE(object));
    return budget > 0 && std::ranges::all_of(items, [&](PyObject* item) {
             return is_fine(check, item, budget - 1);
           });
  }
  if (type == &PyDict_Type) {
    PyObject* value = nullptr;
    Py_ssize_t position = 0;
    while (PyDict_Next(object, &position, nullptr, &value) != 0) {
      if (budget == 0 || !is_fine(check, value, budget - 1)) {
        return false;
      }
    }
    return true;
  }
  return check.opaque_types.contains(py::handle(reinterpret_cast<PyObject*>(type)));
}

}  // namespace

bool ContiguityCheck::passes(const py::tuple& args, const py::dict& kwargs) const {
  constexpr int kLevels = 16;
  size_t position = 0;
  for (const py::handle argument : args) {
    const bool skipped =
        position < skipped_positions.size() ? skipped_positions[position] : skips_other_positions;
    ++position;
    if (!skipped && !is_fine(*this, argument.ptr(), kLevels)) {
      return false;
    }
  }
  // NOLINTNEXTLINE(modernize-use-ranges): pybind11's iterator is no C++20 one
  return std::all_of(kwargs.begin(), kwargs.end(), [&](const auto& entry) {
    const PyObject* known = PyDict_GetItem(skipped_keywords.ptr(), entry.first.ptr());
    const bool skipped = known != nullptr ? known == Py_True : skips_other_keywords;
    return skipped || is_fine(*this, entry.second.ptr(), kLevels);
  });
}

}  // namespace mtc
