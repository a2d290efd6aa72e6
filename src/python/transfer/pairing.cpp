#include "python/transfer/pairing.h"

#include <algorithm>
#include <stdexcept>

#include "python/base/errors.h"
#include "python/base/scalars.h"
#include "python/base/tensor_object.h"

namespace mtc {
namespace {

bool is_tensor(const Node& node) {
  return node.kind == NodeKind::kObject &&
         PyObject_TypeCheck(node.object.ptr(), tensor_type()) != 0;
}

bool moves_itself(const Node& node) {
  return node.kind == NodeKind::kObject && !is_tensor(node) &&
         !is_builtin_scalar(node.object.ptr()) &&
         py::hasattr(py::type::handle_of(node.object), "to");
}

// A tree with an index of each node's children, and of whether any tensor lies below the node.
class Indexed {
 public:
  explicit Indexed(const Tree& tree)
      : tree_(&tree), ends_(tree.nodes().size()), has_tensors_(ends_.size()) {
    for (size_t node = ends_.size(); node-- > 0;) {
      ends_[node] = node + 1;
      has_tensors_[node] = is_tensor(at(node));
      for (uint32_t child = 0; child < at(node).children; ++child) {
        has_tensors_[node] = has_tensors_[node] || has_tensors_[ends_[node]];
        ends_[node] = ends_[ends_[node]];
      }
    }
  }

  const Node& at(size_t node) const { return tree_->nodes()[node]; }
  bool has_tensors(size_t node) const { return has_tensors_[node]; }

  c10::SmallVector<size_t, 8> children(size_t node) const {
    c10::SmallVector<size_t, 8> children;
    for (size_t child = node + 1; child < ends_[node]; child = ends_[child]) {
      children.push_back(child);
    }
    return children;
  }

  [[noreturn]] void refuse(size_t node, const char* reason) const {
    raise_at(tree_->path_to(node), std::make_exception_ptr(std::invalid_argument(reason)));
  }

 private:
  const Tree* tree_;
  std::vector<size_t> ends_;
  std::vector<bool> has_tensors_;
};

class Pairing {
 public:
  Pairing(const Tree& batch, const Tree& out) : batch_(batch), out_(out) {}

  std::vector<Pair> run() && {
    match(0, 0);
    return std::move(pairs_);
  }

 private:
  static constexpr const char* kOnlyInBatch = "out has no tensor for this";
  static constexpr const char* kOnlyInOut = "out has a tensor here, and the batch has none";

  void match(size_t ours, size_t theirs) {
    const Node& node = batch_.at(ours);
    const Node& other = out_.at(theirs);
    if (is_tensor(node) && is_tensor(other)) {
      pairs_.push_back({.node = ours, .from = node.object, .into = other.object});
    } else if (batch_.has_tensors(ours) != out_.has_tensors(theirs)) {
      batch_.refuse(ours, batch_.has_tensors(ours) ? kOnlyInBatch : kOnlyInOut);
    } else if (is_tensor(node) || is_tensor(other)) {
      batch_.refuse(ours, "this is a tensor in only one of the batch and out");
    } else if (batch_.has_tensors(ours)) {
      match_children(ours, theirs);
    }
  }

  void match_children(size_t ours, size_t theirs) {
    constexpr size_t kMatched = 0;
    const auto children = batch_.children(ours);
    auto others = out_.children(theirs);
    for (size_t position = 0; position < children.size(); ++position) {
      const size_t child = children[position];
      const py::object& key = batch_.at(child).key;
      const auto has_key = [&](size_t other) {
        const py::object& its = out_.at(other).key;
        return other != kMatched && (key && its ? key.is(its) || key.equal(its) : !key && !its);
      };
      auto* found = position < others.size() ? &others[position] : others.end();
      if (found == others.end() || !has_key(*found)) {
        found = key ? std::ranges::find_if(others, has_key) : others.end();
      }
      if (found != others.end()) {
        match(child, std::exchange(*found, kMatched));
      } else if (batch_.has_tensors(child)) {
        batch_.refuse(child, kOnlyInBatch);
      }
    }
    for (const size_t other : others) {
      if (other != kMatched && out_.has_tensors(other)) {
        out_.refuse(other, kOnlyInOut);
      }
    }
  }

  Indexed batch_;
  Indexed out_;
  std::vector<Pair> pairs_;
};

}  // namespace

std::vector<Pair> pair_up(const Tree& batch, const Tree& out) {
  for (size_t index = 0; index < out.nodes().size(); ++index) {
    if (moves_itself(out.nodes()[index])) {
      Indexed(out).refuse(
          index,
          "out's object here hides its tensors; describe its class with register_container()");
    }
  }
  return Pairing(batch, out).run();
}

}  // namespace mtc
