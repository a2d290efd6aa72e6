#include "python/walk/tree.h"

#include <algorithm>

#include "python/base/errors.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"
#include "python/walk/record.h"

namespace mtc {

py::list Tree::path_to(size_t node) const {
  struct Step {
    size_t node;
    uint32_t position;
    uint32_t children_seen;
  };
  std::vector<Step> steps{{.node = 0, .position = 0, .children_seen = 0}};
  for (size_t index = 1; index <= node; ++index) {
    while (steps.back().children_seen == nodes_[steps.back().node].children) {
      steps.pop_back();
    }
    const uint32_t position = steps.back().children_seen++;
    steps.push_back({.node = index, .position = position, .children_seen = 0});
  }
  py::list path;
  for (size_t level = 1; level < steps.size(); ++level) {
    const py::object& key = nodes_[steps[level].node].key;
    const NodeKind parent = nodes_[steps[level - 1].node].kind;
    if (!key) {
      path.append(steps[level].position);
    } else if (parent == NodeKind::kNamedTuple || parent == NodeKind::kDataclass) {
      path.append(call(hooks().field, key));
    } else {
      path.append(key);
    }
  }
  return path;
}

py::list Tree::path_to_leaf(size_t leaf) const {
  const auto found = std::ranges::find_if(
      nodes_, [&](const Node& node) { return is_array(node.kind) && leaf-- == 0; });
  return found == nodes_.end() ? py::list() : path_to(found - nodes_.begin());
}

bool Tree::has_custom_nodes() const {
  return std::ranges::any_of(nodes_, [](const Node& node) {
    return node.kind == NodeKind::kCustom || node.kind == NodeKind::kImages;
  });
}

class Tree::Rebuilder {
 public:
  Rebuilder(Tree& tree, Results& results, py::handle device)
      : tree_(&tree), results_(&results), device_(device) {}

  py::object next() {
    const size_t index = next_node_++;
    Node& node = tree_->nodes_[index];
    switch (node.kind) {
      case NodeKind::kTensor:
      case NodeKind::kNumpy:
        return array(node);
      case NodeKind::kList:
        return filled(checked(PyList_New(node.children)));
      case NodeKind::kTuple:
        return filled(checked(PyTuple_New(node.children)));
      case NodeKind::kDict:
        return keyed(node, checked(PyDict_New()), PyDict_SetItem);
      case NodeKind::kOrderedDict:
        return keyed(node, checked(PyODict_New()), PyODict_SetItem);
      case NodeKind::kNamedTuple:
        return new_named_tuple(node.object, filled(checked(PyTuple_New(node.children))));
      case NodeKind::kDataclass:
        return keyed(node, new_dataclass(node.object), PyObject_GenericSetAttr);
      case NodeKind::kCustom:
      case NodeKind::kImages:
        return custom(node, index);
      case NodeKind::kPad:
        return call(hooks().new_pad, filled(checked(PyList_New(node.children))), node.object);
      default:
        return node.object;
    }
  }

 private:
  py::object array(Node& node) {
    const size_t leaf = next_leaf_++;
    if (!node.object) {
      node.object = checked(wrap_tensor(results_->take_tensor(leaf)));
      if (node.kind == NodeKind::kNumpy && device_.is_none()) {
        node.object = call(node.object.attr("numpy"));
      }
    }
    return node.object;
  }

  py::object filled(py::object sequence) {
    PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
    for (Py_ssize_t index = 0; index < Py_SIZE(sequence.ptr()); ++index) {
      items[index] = next().release().ptr();
    }
    return sequence;
  }

  py::object keyed(const Node& node, py::object container,
                   int (*set)(PyObject*, PyObject*, PyObject*)) {
    for (uint32_t child = 0; child < node.children; ++child) {
      PyObject* key = tree_->nodes_[next_node_].key.ptr();
      if (set(container.ptr(), key, next().ptr()) != 0) {
        throw py::error_already_set();
      }
    }
    return container;
  }

  py::object custom(const Node& node, size_t index) {
    const py::object children = filled(checked(PyList_New(node.children)));
    try {
      return call(node.object, children, device_);
    } catch (const py::error_already_set&) {
      raise_at(tree_->path_to(index), std::current_exception());
    }
  }

  Tree* tree_;
  Results* results_;
  py::handle device_;
  size_t next_node_ = 0;
  size_t next_leaf_ = 0;
};

py::object Tree::rebuild(Results& results, py::handle device) {
  return Rebuilder(*this, results, device).next();
}

}  // namespace mtc
