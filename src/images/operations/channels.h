#pragma once

#include <array>

#include "images/step.h"

namespace mtc::images {

// The numbers are, for each channel, the one that it is taken from.
struct Permute {
  struct Choose {
    std::array<int, kChannels> sources;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      return by_channel([&](int index) { return channel(from(x, y), sources[index]); });
    }
  };

  static constexpr const char* kName = "permute";
  using Kernels = List<Remake<Choose>>;

  static void plan(auto& chain, const Step& step) {
    chain.remake(Choose{{step.integer(0), step.integer(1), step.integer(2)}});
  }
};

}  // namespace mtc::images
