#pragma once

#include <c10/util/SmallVector.h>

#include "python/base/hooks.h"
#include "sources/block.h"

namespace mtc {

// A container type that C++ takes apart and rebuilds itself: a named tuple, a dataclass, or
// OrderedDict. Python describes each such type once.
struct Record {
  // The children, with the keys that they are rebuilt with.
  struct Child {
    py::object key;
    py::object value;
  };
  using Children = c10::SmallVector<Child, 8>;

  // Returns false for an instance that holds more, or less, than its type says.
  bool open(PyObject* instance, Children& children) const;

  NodeKind kind;
  // The names of the fields, in order, as interned strings.
  py::tuple names;
  // The Python function that takes apart the instances which open() refuses.
  py::object opener;
};

// These make an instance without running the class's own __new__ or __init__.
py::object new_named_tuple(py::handle type, const py::object& items);
py::object new_dataclass(py::handle type);

}  // namespace mtc
