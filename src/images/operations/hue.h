#pragma once

#include <array>
#include <cmath>

#include "images/step.h"

namespace mtc::images {

// Converts to Pillow's HSV in bytes, adds the one number to the hue, and converts back.
struct Hue {
  struct Turn {
    int shift;

    MTC_PORTABLE static int hue_of(Pixel pixel, int most, int least) {
      const auto lack = [&](int index) {
        return static_cast<float>(most - channel(pixel, index)) / static_cast<float>(most - least);
      };
      float sixths = lack(2) - lack(1);
      if (channel(pixel, 0) != most) {
        sixths = static_cast<float>(channel(pixel, 1) == most ? 2.0 + lack(0) - lack(2)
                                                              : 4.0 + lack(1) - lack(0));
      }
      const double turns = (sixths / 6.0) + 1.0;
      return static_cast<int>(static_cast<float>(turns - std::floor(turns)) * 255.0);
    }

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const Pixel pixel = from(x, y);
      const int higher = std::max(channel(pixel, 0), channel(pixel, 1));
      const int lower = std::min(channel(pixel, 0), channel(pixel, 1));
      const int most = std::max(higher, channel(pixel, 2));
      const int least = std::min(lower, channel(pixel, 2));
      if (most == least) {
        return pixel;
      }
      const float exact_saturation = static_cast<float>(most - least) / static_cast<float>(most);
      const auto saturation =
          static_cast<float>(static_cast<int>(exact_saturation * 255.0) / 255.0);
      const double sixths = ((hue_of(pixel, most, least) + shift) & 255) * 6.0 / 255.0;
      const auto sector = static_cast<int>(sixths);
      const auto rest = static_cast<float>(sixths - sector);
      const auto dimmed = [&](double by) {
        return static_cast<int>(std::round(most * (1.0 - by)));
      };
      const int low = dimmed(saturation);
      const int middle = dimmed(sector % 2 == 1 ? saturation * rest : saturation * (1.0 - rest));
      // Each channel runs through the same six sectors, two behind the channel before it.
      return by_channel([&](int index) {
        const int own = (sector + 6 - (2 * index)) % 6;
        if (own == 1 || own == 4) {
          return middle;
        }
        return own == 0 || own == 5 ? most : low;
      });
    }
  };

  static constexpr const char* kName = "hue";
  using Kernels = List<Remake<Turn>>;

  static void plan(auto& chain, const Step& step) { chain.remake(Turn{step.integer(0)}); }
};

}  // namespace mtc::images
