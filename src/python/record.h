#pragma once

#include <c10/util/SmallVector.h>

#include "python/hooks.h"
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
  // The fields, in order. They are interned.
  py::tuple names;
  // For the instances that open() refuses.
  py::object opener;
};

// Neither runs any code of the class's own.
py::object new_named_tuple(py::handle type, const py::object& items);
py::object new_dataclass(py::handle type);

}  // namespace mtc
