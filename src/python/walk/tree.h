#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "engine/results.h"
#include "plan/limits.h"
#include "python/base/hooks.h"
#include "sources/block.h"

namespace mtc {

struct Node {
  NodeKind kind = NodeKind::kObject;
  uint32_t children = 0;
  // The node's key in its parent, or null where the parent is a sequence.
  py::object key;
  // The object that the rebuild returns, or for a custom container the function that builds it. For
  // an array, this is null until the rebuild.
  py::object object;
};

// A batch's structure, flat and in pre-order. Its n-th array node is the n-th leaf of a LeafList.
// Every method needs the GIL.
class Tree {
 public:
  // The returned reference is valid until the next add().
  [[gnu::always_inline]] Node& add(py::handle key) {
    if (nodes_.size() >= kMaxNodes) {
      throw std::length_error("the batch holds more than the limit of 16,777,216 objects");
    }
    Node& node = nodes_.emplace_back();
    node.key = py::reinterpret_borrow<py::object>(key);
    return node;
  }
  // Removes the last node, and returns its key.
  py::object take_back() {
    py::object key = std::move(nodes_.back().key);
    nodes_.pop_back();
    return key;
  }
  Node& operator[](size_t node) { return nodes_[node]; }
  Node& last() { return nodes_.back(); }
  const std::vector<Node>& nodes() const { return nodes_; }
  void reserve(size_t nodes) { nodes_.reserve(nodes); }

  // The keys and positions that lead to a node. The nodes after it need not exist.
  py::list path_to(size_t node) const;
  // For a leaf that has no node, the path is empty.
  py::list path_to_leaf(size_t leaf) const;

  // Whether rebuild() runs code that may look at the tensors' values.
  bool has_custom_nodes() const;
  // Whether rebuild() queues work on the device, and so must run on the consumer's stream.
  bool has_late_work() const { return has_late_work_; }
  void note_late_work() { has_late_work_ = true; }

  // Takes the tensors out of `results`. If a custom container raises, rebuild() can be called
  // again.
  // A `device` of None restores the batch as it was, NumPy arrays included.
  py::object rebuild(Results& results, py::handle device);

 private:
  class Rebuilder;

  std::vector<Node> nodes_;
  bool has_late_work_ = false;
};

}  // namespace mtc
