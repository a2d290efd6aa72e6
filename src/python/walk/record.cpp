#include "python/walk/record.h"

#include "python/base/gil.h"

namespace mtc {
namespace {

py::object borrowed(PyObject* object) {
  return py::reinterpret_borrow<py::object>(object);
}

// The instance's __dict__, or null for a type whose instances have none.
py::object attributes_of(PyObject* instance) {
  return Py_TYPE(instance)->tp_dictoffset == 0
             ? py::object()
             : checked(PyObject_GenericGetDict(instance, nullptr));
}

bool open_named_tuple(PyObject* instance, const py::tuple& names, Record::Children& children) {
  if (PyTuple_GET_SIZE(instance) != PyTuple_GET_SIZE(names.ptr())) {
    return false;
  }
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(instance); ++index) {
    children.push_back({.key = borrowed(PyTuple_GET_ITEM(names.ptr(), index)),
                        .value = borrowed(PyTuple_GET_ITEM(instance, index))});
  }
  return true;
}

// After move_to_end(), only the OrderedDict's own iterator knows the order of its keys.
bool open_ordered_dict(PyObject* instance, Record::Children& children) {
  const py::object keys = checked(PyObject_GetIter(instance));
  while (auto key = py::reinterpret_steal<py::object>(PyIter_Next(keys.ptr()))) {
    py::object value = borrowed(PyDict_GetItemWithError(instance, key.ptr()));
    if (!value) {
      PyErr_Clear();
      return false;
    }
    children.push_back({.key = std::move(key), .value = std::move(value)});
  }
  if (PyErr_Occurred() != nullptr) {
    throw py::error_already_set();
  }
  return true;
}

bool open_attributes(PyObject* attributes, const py::tuple& names, Record::Children& children) {
  if (PyDict_GET_SIZE(attributes) != PyTuple_GET_SIZE(names.ptr())) {
    return false;
  }
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t index = 0, at = 0; PyDict_Next(attributes, &at, &key, &value) != 0; ++index) {
    if (key != PyTuple_GET_ITEM(names.ptr(), index)) {
      return false;
    }
    children.push_back({.key = borrowed(key), .value = borrowed(value)});
  }
  return true;
}

bool open_slots(PyObject* instance, const py::tuple& names, Record::Children& children) {
  for (const py::handle name : names) {
    auto value = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(instance, name.ptr()));
    if (!value) {
      PyErr_Clear();  // The slot was never set.
      return false;
    }
    children.push_back({.key = borrowed(name.ptr()), .value = std::move(value)});
  }
  return true;
}

PyTypeObject* as_type(py::handle type) {
  if (PyType_Check(type.ptr()) == 0) {
    throw py::type_error("a record's class has been replaced by something else");
  }
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

}  // namespace

bool Record::open(PyObject* instance, Children& children) const {
  const py::object attributes = attributes_of(instance);
  if (kind == NodeKind::kDataclass) {
    return attributes ? open_attributes(attributes.ptr(), names, children)
                      : open_slots(instance, names, children);
  }
  if (attributes && PyDict_GET_SIZE(attributes.ptr()) > 0) {
    return false;
  }
  return kind == NodeKind::kNamedTuple ? open_named_tuple(instance, names, children)
                                       : open_ordered_dict(instance, children);
}

py::object new_named_tuple(py::handle type, const py::object& items) {
  if (PyType_FastSubclass(as_type(type), Py_TPFLAGS_TUPLE_SUBCLASS) == 0) {
    throw py::type_error("a named tuple's class has been replaced by something else");
  }
  const py::object arguments = checked(PyTuple_Pack(1, items.ptr()));
  return checked(PyTuple_Type.tp_new(as_type(type), arguments.ptr(), nullptr));
}

py::object new_dataclass(py::handle type) {
  const py::tuple no_arguments;
  return checked(PyBaseObject_Type.tp_new(as_type(type), no_arguments.ptr(), nullptr));
}

}  // namespace mtc
