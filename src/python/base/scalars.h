#pragma once

#include <Python.h>

namespace mtc {

// Whether the object is immutable, and holds no other object.
inline bool is_builtin_scalar(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type ||
         type == &PyBool_Type || type == &PyBytes_Type || object == Py_None;
}

}  // namespace mtc
