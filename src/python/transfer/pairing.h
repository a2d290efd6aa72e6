#pragma once

#include <vector>

#include "python/walk/walk.h"

namespace mtc {

// A tensor of a batch, and the one at its place in `out`.
struct Pair {
  size_t node;
  py::object from;
  py::object into;
};

// Pairs the tensors of two results of outline_of(). Children are matched by their keys, or else by
// position. Parts that hold no tensor need not match. Any other difference raises a ValueError that
// names it.
std::vector<Pair> pair_up(const Tree& batch, const Tree& out);

}  // namespace mtc
