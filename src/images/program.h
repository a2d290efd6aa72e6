#pragma once

#include <span>
#include <string>
#include <vector>

#include "images/step.h"

namespace mtc::images {

// A step names its operation by the place in this list.
std::vector<std::string> operation_names();

// The items of a program, without their canvases. They point into it. See Note [Programs].
std::vector<Item> items_of(std::span<const double> program);

// Gives the items the canvases of a dense tensor at `data`, whose last three dimensions are those
// of an item. `strides` count elements.
void place_items(std::span<Item> items, Address data, std::span<const int64_t> sizes,
                 std::span<const int64_t> strides, int element_size);

// Whether the item has an image, and is not just pasted.
bool has_image(const Item& item);
// The blob of the file that the item opens, or -1.
int jpeg_of(const Item& item);

}  // namespace mtc::images
