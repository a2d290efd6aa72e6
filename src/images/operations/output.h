#pragma once

#include "images/operations/tables.h"

namespace mtc::images {

MTC_PORTABLE void copy_element(Address into, Address from, int size) {
  if (size == 4) {
    *at<uint32_t>(into) = *at<const uint32_t>(from);
  } else if (size == 2) {
    *at<uint16_t>(into) = *at<const uint16_t>(from);
  } else if (size == 1) {
    *at<uint8_t>(into) = *at<const uint8_t>(from);
  } else {
    *at<uint64_t>(into) = *at<const uint64_t>(from);
  }
}

// Writes the image to the canvas. The blob has the element for each channel and level, and the
// numbers are the first channel, row and column.
struct Write {
  struct Convert {
    View from;
    Canvas into;
    Address table;

    MTC_PORTABLE void operator()(uint32_t item) const {
      const uint32_t x = item % from.width;
      const uint32_t y = item / from.width;
      const Pixel pixel = from(static_cast<int>(x), static_cast<int>(y));
      for (int index = 0; index < kChannels; ++index) {
        const int offset = ((index * kLevels) + channel(pixel, index)) * into.element_size;
        copy_element(into.address(index, y, x), table + offset, into.element_size);
      }
    }
  };

  static constexpr const char* kName = "write";
  using Kernels = List<Convert>;

  static void plan(auto& chain, const Step& step) {
    const View from = chain.read();
    const Canvas into = chain.canvas().from(step.integer(0), step.integer(1), step.integer(2));
    chain.add(from.area(), Convert{from, into, chain.address_of(step.blob)});
  }
};

// Writes the blob's elements to a part of the canvas. The numbers are the first channel, row and
// column, the counts of those, and whether the blob has just one element for each channel.
struct Paste {
  struct Copy {
    Address from;
    Canvas into;
    int channels;
    uint32_t height;
    uint32_t width;
    bool is_uniform;

    MTC_PORTABLE void operator()(uint32_t item) const {
      for (int64_t index = 0; index < channels; ++index) {
        const int64_t element = is_uniform ? index : (index * height * width) + item;
        copy_element(into.address(index, item / width, item % width),
                     from + (element * into.element_size), into.element_size);
      }
    }
  };

  static constexpr const char* kName = "paste";
  using Kernels = List<Copy>;

  static void plan(auto& chain, const Step& step) {
    const Copy copy{.from = chain.address_of(step.blob),
                    .into = chain.canvas().from(step.integer(0), step.integer(1), step.integer(2)),
                    .channels = step.integer(3),
                    .height = static_cast<uint32_t>(step.integer(4)),
                    .width = static_cast<uint32_t>(step.integer(5)),
                    .is_uniform = step.integer(6) != 0};
    chain.add(int64_t{copy.height} * copy.width, copy);
  }
};

}  // namespace mtc::images
