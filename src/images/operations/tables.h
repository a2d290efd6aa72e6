#pragma once

#include "images/step.h"

namespace mtc::images {

inline constexpr int kLevels = 256;

// Maps each channel by a table. The blob has a pixel for each level.
struct Point {
  struct LookUp {
    Address table;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const Pixel pixel = from(x, y);
      return by_channel(
          [&](int index) { return channel(at<const Pixel>(table)[channel(pixel, index)], index); });
    }
  };

  static constexpr const char* kName = "point";
  using Kernels = List<Remake<LookUp>>;

  static void plan(auto& chain, const Step& step) {
    chain.remake(LookUp{chain.address_of(step.blob)});
  }
};

// Pillow's autocontrast, or its equalize if the one number is 1. Each makes a channel's table from
// that channel's histogram.
struct Spread {
  struct Count {
    View from;
    Address counts;

    MTC_PORTABLE void operator()(uint32_t item) const {
      const Pixel pixel = from.numbered(item);
      for (int index = 0; index < kChannels; ++index) {
        add_atomically(&at<uint32_t>(counts)[(index * kLevels) + channel(pixel, index)], 1U);
      }
    }
  };

  // An item is a channel.
  struct Tabulate {
    Address counts;
    Address table;
    uint32_t pixels;
    bool equalizes;

    MTC_PORTABLE void operator()(uint32_t item) const {
      const uint32_t* count = at<const uint32_t>(counts) + (size_t{item} * kLevels);
      int lowest = kLevels;
      int highest = 0;
      for (int level = 0; level < kLevels; ++level) {
        lowest = count[level] > 0 ? std::min(lowest, level) : lowest;
        highest = count[level] > 0 ? level : highest;
      }
      const uint32_t step = (pixels - count[highest]) / 255;
      const double scale = 255.0 / std::max(highest - lowest, 1);
      uint32_t below = step / 2;
      for (int level = 0; level < kLevels; ++level) {
        int value = level;
        if (equalizes && step > 0) {
          value = static_cast<int>(below / step);
        } else if (!equalizes && highest > lowest) {
          value = static_cast<int>((level * scale) + (-lowest * scale));
        }
        at<uint8_t>(table)[(level * sizeof(Pixel)) + item] = clamped(value, 0, 255);
        below += count[level];
      }
    }
  };

  static constexpr const char* kName = "spread";
  using Kernels = List<Count, Tabulate>;

  static void plan(auto& chain, const Step& step) {
    const View from = chain.read();
    const Address counts = chain.allocate_zeros(sizeof(uint32_t) * kChannels * kLevels);
    const Address table = chain.allocate(sizeof(Pixel) * kLevels);
    chain.add(from.area(), Count{from, counts});
    chain.add(kChannels,
              Tabulate{counts, table, static_cast<uint32_t>(from.area()), step.integer(0) != 0});
    chain.remake(Point::LookUp{table});
  }
};

}  // namespace mtc::images
