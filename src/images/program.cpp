#include "images/program.h"

#include <stdexcept>

#include "images/passes.h"

namespace mtc::images {
namespace {

template <typename... Each>
std::vector<std::string> names_of(List<Each...> /*operations*/) {
  return {Each::kName...};
}

}  // namespace

std::vector<std::string> operation_names() {
  return names_of(Operations{});
}

std::vector<Item> items_of(std::span<const double> program) {
  const auto take = [&](double count) {
    if (count > static_cast<double>(program.size())) {
      throw std::logic_error("a program of image steps is cut short");
    }
    const std::span<const double> taken = program.first(static_cast<size_t>(count));
    program = program.subspan(taken.size());
    return taken;
  };
  std::vector<Item> items;
  while (!program.empty()) {
    std::vector<Step>& steps = items.emplace_back().steps;
    steps.resize(static_cast<size_t>(take(1)[0]));
    for (Step& step : steps) {
      const std::span<const double> head = take(3);
      step = {static_cast<size_t>(head[0]), static_cast<int>(head[1]), take(head[2])};
    }
  }
  return items;
}

void place_items(std::span<Item> items, Address data, std::span<const int64_t> sizes,
                 std::span<const int64_t> strides, int element_size) {
  const std::span<const int64_t> size = sizes.last(3);
  const std::span<const int64_t> stride = strides.last(3);
  for (Item& item : items) {
    item.canvas = {data, stride[0] * element_size, stride[1] * element_size,
                   stride[2] * element_size, element_size};
    data += size[0] * size[1] * size[2] * element_size;
  }
}

bool has_image(const Item& item) {
  return std::ranges::count(item.steps, index_of<Write>(Operations{}), &Step::operation) > 0;
}

int jpeg_of(const Item& item) {
  const auto found =
      std::ranges::find(item.steps, index_of<OpenJpeg>(Operations{}), &Step::operation);
  return found == item.steps.end() ? -1 : found->blob;
}

}  // namespace mtc::images
