#pragma once

#include <array>
#include <cmath>

#include "images/step.h"

namespace mtc::images {

// Pillow's GaussianBlur, which is three box blurs in each direction. The numbers are the standard
// deviations across and down.
struct Blur {
  static constexpr int kBoxes = 3;

  // The two pixels just beyond the radius have a part of the others' weight.
  struct Average {
    int radius;
    uint32_t weight;
    uint32_t edge_weight;
    bool is_vertical;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      std::array<uint32_t, kChannels> sums{};
      for (int offset = -radius - 1; offset <= radius + 1; ++offset) {
        const Pixel pixel = is_vertical ? from.nearest(x, y + offset) : from.nearest(x + offset, y);
        const uint32_t share = offset < -radius || offset > radius ? edge_weight : weight;
        MTC_UNROLL
        for (int index = 0; index < kChannels; ++index) {
          sums[index] += share * channel(pixel, index);
        }
      }
      return by_channel(
          [&](int index) { return static_cast<int>((sums[index] + (1U << 23U)) >> 24U); });
    }
  };

  static constexpr const char* kName = "blur";
  using Kernels = List<Remake<Average>>;

  // The radius of a box, with its fraction, that has a third of the variance.
  static float box_radius(float deviation) {
    const float variance = deviation * deviation / kBoxes;
    const auto length = static_cast<float>(std::sqrt((12.0 * variance) + 1.0));
    const auto whole = static_cast<float>(std::floor((length - 1.0) / 2.0));
    const float excess = ((2 * whole) + 1) * ((whole * (whole + 1)) - (3 * variance));
    return whole + (excess / (6 * (variance - ((whole + 1) * (whole + 1)))));
  }

  static void plan(auto& chain, const Step& step) {
    constexpr uint32_t kOne = 1U << 24U;
    for (const bool is_vertical : {false, true}) {
      const float radius = box_radius(static_cast<float>(step.numbers[is_vertical ? 1 : 0]));
      const auto whole = static_cast<int>(radius);
      const auto weight = static_cast<uint32_t>(static_cast<float>(kOne) / ((radius * 2) + 1));
      const uint32_t edge_weight = (kOne - (((2 * whole) + 1) * weight)) / 2;
      for (int box = 0; box < kBoxes && radius != 0; ++box) {
        chain.remake(Average{whole, weight, edge_weight, is_vertical});
      }
    }
  }
};

}  // namespace mtc::images
