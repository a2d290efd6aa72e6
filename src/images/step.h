#pragma once

#include <span>
#include <vector>

#include "images/pixels.h"

namespace mtc::images {

// Note [Programs]
// The Python package records what is done to each image as an item, which is a list of steps. The
// first step opens a source, later ones change the pixels, and the last ones write the tensor. A
// step names an operation, and has numbers and at most one blob. A blob is a run of bytes that is
// uploaded with the batch, such as a file or a table, and that several steps may share.
// A program is the items of one tensor, as doubles: for each item its count of steps, and for each
// step its operation, its blob or -1, its count of numbers, and those numbers. The package has
// checked the numbers. Programs pass between processes of one build, and are never stored.

struct Blob {
  // Planning may read the bytes here. Kernels read them at `address`.
  std::span<const std::byte> bytes;
  Address address = 0;
};

struct Step {
  size_t operation = 0;
  int blob = -1;
  std::span<const double> numbers;

  int integer(size_t index) const { return static_cast<int>(numbers[index]); }
  Box box(size_t index) const {
    return {integer(index), integer(index + 1), integer(index + 2), integer(index + 3)};
  }
};

// The place of one item in its tensor. The steps between neighbours count bytes.
struct Canvas {
  Address origin = 0;
  int64_t channel_step = 0;
  int64_t row_step = 0;
  int64_t column_step = 0;
  int element_size = 1;

  MTC_PORTABLE Address address(int64_t channel, int64_t y, int64_t x) const {
    return origin + (channel * channel_step) + (y * row_step) + (x * column_step);
  }
  Canvas from(int channel, int y, int x) const {
    return {address(channel, y, x), channel_step, row_step, column_step, element_size};
  }
};

struct Item {
  std::vector<Step> steps;
  Canvas canvas;
};

}  // namespace mtc::images
