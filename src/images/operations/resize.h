#pragma once

#include <array>
#include <cmath>

#include "images/step.h"

namespace mtc::images {

// Pillow's antialiased resize, one direction after the other, with bytes between the two. The
// numbers are the new width and height, whether the filter is cubic, and whether rows come first.
struct Resize {
  static constexpr int kWeightBits = 22;

  struct Span {
    int first;
    int count;
  };

  // Works out the weights for one direction. An item is a place in the output.
  struct Weigh {
    Address spans;
    // Tap t of place p is at `t * after + p`, so that neighbouring threads read neighbours.
    Address weights;
    int before;
    int after;
    bool is_cubic;

    MTC_PORTABLE double scale() const { return static_cast<double>(before) / after; }
    MTC_PORTABLE double stretch() const { return std::max(scale(), 1.0); }
    MTC_PORTABLE double reach() const { return (is_cubic ? 2.0 : 1.0) * stretch(); }

    MTC_PORTABLE double filter(double distance) const {
      const double x = distance < 0 ? -distance : distance;
      if (x < 1) {
        return is_cubic ? (((1.5 * x) - 2.5) * x * x) + 1 : 1 - x;
      }
      return is_cubic && x < 2 ? (((((x - 5) * x) + 8) * x) - 4) * -0.5 : 0;
    }

    MTC_PORTABLE void operator()(uint32_t place) const {
      const double centre = (place + 0.5) * scale();
      const double shrink = 1.0 / stretch();
      // NOLINTBEGIN(bugprone-incorrect-roundings): Pillow rounds in this way.
      const int first = std::max(static_cast<int>(centre - reach() + 0.5), 0);
      const int count = std::min(static_cast<int>(centre + reach() + 0.5), int{before}) - first;
      // NOLINTEND(bugprone-incorrect-roundings)
      const auto weight = [&](int tap) { return filter((tap + first - centre + 0.5) * shrink); };
      double total = 0;
      for (int tap = 0; tap < count; ++tap) {
        total += weight(tap);
      }
      for (int tap = 0; tap < count; ++tap) {
        const double share = weight(tap) / total;
        at<int>(weights)[(int64_t{tap} * after) + place] =
            static_cast<int>((share < 0 ? -0.5 : 0.5) + (share * (1 << kWeightBits)));
      }
      at<Span>(spans)[place] = {first, count};
    }
  };

  struct Resample {
    Address spans;
    Address weights;
    int after;
    bool is_vertical;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const int place = is_vertical ? y : x;
      const Span span = at<const Span>(spans)[place];
      const auto* first =
          at<const Pixel>(is_vertical ? from.address(x, span.first) : from.address(span.first, y));
      const int64_t step = is_vertical ? from.down : from.across;
      std::array<int, kChannels> sums{};
      for (int64_t tap = 0; tap < span.count; ++tap) {
        const int weight = at<const int>(weights)[(tap * after) + place];
        const Pixel pixel = first[tap * step];
        MTC_UNROLL
        for (int index = 0; index < kChannels; ++index) {
          sums[index] += weight * channel(pixel, index);
        }
      }
      return by_channel(
          [&](int index) { return (sums[index] + (1 << (kWeightBits - 1))) >> kWeightBits; });
    }
  };

  static constexpr const char* kName = "resize";
  using Kernels = List<Weigh, Remake<Resample>>;

  static void plan(auto& chain, const Step& step) {
    const bool rows_first = step.integer(3) != 0;
    for (const bool is_vertical : {rows_first, !rows_first}) {
      const View from = chain.view();
      Weigh weigh{.spans = 0,
                  .weights = 0,
                  .before = is_vertical ? from.height : from.width,
                  .after = step.integer(is_vertical ? 1 : 0),
                  .is_cubic = step.integer(2) != 0};
      if (weigh.before == weigh.after) {
        continue;
      }
      const int64_t taps = (2 * static_cast<int64_t>(std::ceil(weigh.reach()))) + 1;
      weigh.spans = chain.allocate(weigh.after * sizeof(Span));
      weigh.weights = chain.allocate(taps * weigh.after * sizeof(int));
      chain.prepare(weigh.after, weigh);
      chain.remake(is_vertical ? from.width : weigh.after, is_vertical ? weigh.after : from.height,
                   Resample{weigh.spans, weigh.weights, weigh.after, is_vertical});
    }
  }
};

}  // namespace mtc::images
