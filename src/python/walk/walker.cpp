#include "python/walk/walker.h"

#include <stdexcept>

#include "python/base/gil.h"
#include "python/base/scalars.h"
#include "python/walk/walk.h"

namespace mtc {

void Walker::visit_named(PyObject* object, PyObject* key) {
  const auto owner = py::reinterpret_borrow<py::object>(object);  // A key's `==` can run any code.
  const auto name = py::reinterpret_borrow<py::object>(key);
  const NamedDtype above = std::exchange(named_, spec_->casts.under(key, named_));
  visit_node(object, key);
  named_ = above;
}

void Walker::visit_node(PyObject* object, PyObject* key) {
  Node& node = add_node(key);
  const PyTypeObject* type = Py_TYPE(object);
  if (excludes_ && key != nullptr && spec_->exclude.contains(py::handle(key))) {
    node.kind = NodeKind::kExcluded;
    keep(object);
  } else if (type == tensor_type_) {
    node.object = py::reinterpret_borrow<py::object>(object);
    if (may_cast()) {
      // A cast works on the last node, and may add more.
      visit_pending();
      visit_tensor(std::move(walk_.tree[current_].object));
    } else if (!outlines_) {
      defer_tensor(object);
    }
  } else if (is_builtin_scalar(object)) {
    node.object = py::reinterpret_borrow<py::object>(object);
  } else if (type == &PyDict_Type) {
    visit_dict(py::reinterpret_borrow<py::object>(object));
  } else if (type == &PyList_Type || type == &PyTuple_Type) {
    node.kind = type == &PyList_Type ? NodeKind::kList : NodeKind::kTuple;
    visit_items(object, py::reinterpret_borrow<py::object>(object), py::handle());
  } else {
    auto other = py::reinterpret_borrow<py::object>(object);
    const Treatments::Entry& entry = treatments_.of(Py_TYPE(object));
    if (entry.record == nullptr || !visit_record(other, entry)) {
      visit_pending();
      visit_other(std::move(other), entry);
    }
  }
}

void Walker::enter(PyObject* container, Py_ssize_t children) {
  // A cycle goes deep at once, so shallow levels can skip the search.
  constexpr size_t kShallow = 4;
  if (parents_.size() >= kShallow && std::ranges::find(parents_, container) != parents_.end()) {
    throw std::invalid_argument("this container holds itself");
  }
  if (parents_.size() >= kMaxNesting) {
    throw std::length_error("the batch is nested deeper than the limit of 1,000 levels");
  }
  parents_.push_back(container);
  walk_.tree[current_].children = static_cast<uint32_t>(std::min<size_t>(children, kMaxNodes));
}

void Walker::require_unchanged(bool unchanged) {
  if (!unchanged) {
    throw std::runtime_error("its container changed size while it was being read");
  }
}

void Walker::visit_items(PyObject* container, const py::object& items, py::handle keys) {
  constexpr Py_ssize_t kLookAhead = 8;
  const Py_ssize_t count = Py_SIZE(items.ptr());
  const size_t node = current_;
  enter(container, count);
  for (Py_ssize_t index = 0, ahead = 0; index < count; ++index) {
    for (; ahead < std::min(index + kLookAhead, count); ++ahead) {
      __builtin_prefetch(PySequence_Fast_GET_ITEM(items.ptr(), ahead));
    }
    at_position(node, index, [&] {
      visit(PySequence_Fast_GET_ITEM(items.ptr(), index),
            keys ? PyTuple_GET_ITEM(keys.ptr(), index) : nullptr);
    });
    require_unchanged(Py_SIZE(items.ptr()) == count);
  }
  parents_.pop_back();
}

void Walker::visit_dict(const py::object& dict) {
  const Py_ssize_t count = PyDict_GET_SIZE(dict.ptr());
  walk_.tree[current_].kind = NodeKind::kDict;
  enter(dict.ptr(), count);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t position = 0;
  for (Py_ssize_t index = 0; index < count; ++index) {
    require_unchanged(PyDict_Next(dict.ptr(), &position, &key, &value) != 0);
    visit(value, key);
    require_unchanged(PyDict_GET_SIZE(dict.ptr()) == count);
  }
  parents_.pop_back();
}

bool Walker::visit_record(const py::object& object, const Treatments::Entry& entry) {
  Record::Children children;
  if (!entry.record->open(object.ptr(), children)) {
    return false;
  }
  Node& node = walk_.tree[current_];
  node.kind = entry.record->kind;
  if (has_object(node.kind)) {
    node.object = entry.type;
  }
  enter(object.ptr(), std::ssize(children));
  for (size_t index = 0, parent = current_; index < children.size(); ++index) {
    at_position(parent, index,
                [&] { visit(children[index].value.ptr(), children[index].key.ptr()); });
  }
  parents_.pop_back();
  return true;
}

void Walker::visit_other(py::object object, const Treatments::Entry& entry) {
  const bool is_tensor = PyObject_TypeCheck(object.ptr(), tensor_type_) != 0;
  if (outlines_ && (is_tensor || PyCallable_Check(entry.treatment.ptr()) == 0)) {
    keep(object.ptr());
    return;
  }
  if (entry.is_numpy) {
    visit_numpy(std::move(object));
    return;
  }
  if (entry.is_rows) {
    visit_rows(std::move(object));
    return;
  }
  if (entry.is_pad) {
    visit_pad(object);
    return;
  }
  if (entry.is_images) {
    visit_images(object);
    return;
  }
  py::object treatment = entry.treatment;
  if (!hand_off_ && is_tensor && route_of_special(tensor_of(object.ptr())) == Route::kUntouched) {
    leave_or_move(object.ptr(), Route::kUntouched);
    return;
  }
  if (PyCallable_Check(treatment.ptr()) != 0) {
    treatment = call(treatment, object);
  }
  if (py::isinstance<py::tuple>(treatment)) {
    visit_custom(object, treatment.cast<py::tuple>());
  } else if (treatment.cast<Treatment>() == Treatment::kOwnTo) {
    leave_or_move(object.ptr(), Route::kOwnTo);
  } else {
    keep(object.ptr());
  }
}

void Walker::visit_custom(const py::object& container, const py::tuple& parts) {
  const py::tuple children(parts[0]);
  const py::object keys = parts[1].is_none() ? py::object() : py::tuple(parts[1]);
  if (keys && py::len(keys) != children.size()) {
    throw std::invalid_argument("the container has not as many keys as children");
  }
  walk_.tree[current_].kind = NodeKind::kCustom;
  walk_.tree[current_].object = parts[2];
  visit_items(container.ptr(), children, keys);
}

Walk walk_batch(py::handle batch, const Spec& spec) {
  return Walker(spec, Purpose::kCopy).run([&](Walker& walker) {
    walker.visit(batch.ptr(), nullptr);
  });
}

Walk walk_for_hand_off(py::handle batch, const Spec& spec) {
  return Walker(spec, Purpose::kHandOff).run([&](Walker& walker) {
    walker.visit(batch.ptr(), nullptr);
  });
}

Tree outline_of(py::handle batch, const py::frozenset& exclude) {
  const Spec spec{.destination = {}, .options = {}, .device = {}, .exclude = exclude, .casts = {}};
  const auto visit = [&](Walker& walker) { walker.visit(batch.ptr(), nullptr); };
  return Walker(spec, Purpose::kOutline).run(visit).tree;
}

Walk walk_block(BlockReader block, Origin origin, const py::list& objects, const Spec& spec,
                bool move_objects) {
  return Walker(spec, move_objects ? Purpose::kCopy : Purpose::kRestore).run([&](Walker& walker) {
    walker.visit_block(block, origin, objects);
  });
}

}  // namespace mtc
