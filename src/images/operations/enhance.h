#pragma once

#include "images/step.h"

namespace mtc::images {

// Pillow's ImageEnhance, which blends an image with a duller form of itself. The numbers are the
// kind and the factor.
struct Enhance {
  enum class Kind : uint8_t { kBrightness, kColor, kContrast, kSharpness };
  // CUDA's atomic addition takes this type, and not uint64_t.
  using Total = unsigned long long;

  // An item adds up every `items`-th pixel.
  struct AddLuma {
    View from;
    Address total;
    uint32_t items;

    MTC_PORTABLE void operator()(uint32_t item) const {
      Total sum = 0;
      for (uint32_t index = item; index < from.area(); index += items) {
        sum += luma(from.numbered(index));
      }
      add_atomically(at<Total>(total), sum);
    }
  };

  struct Blend {
    Address total;
    float factor;
    Kind kind;

    // Pillow's SMOOTH filter. A thirteenth is never near a half, so its floats round as these do.
    MTC_PORTABLE static Pixel smoothed(const View& from, int x, int y) {
      if (!from.holds(x - 1, y - 1) || !from.holds(x + 1, y + 1)) {
        return from(x, y);
      }
      return by_channel([&](int index) {
        int sum = 4 * channel(from(x, y), index);
        for (int near = 0; near < 9; ++near) {
          sum += channel(from(x - 1 + (near % 3), y - 1 + (near / 3)), index);
        }
        return (sum + 6) / 13;
      });
    }

    MTC_PORTABLE Pixel dull(const View& from, int x, int y) const {
      int gray = 0;
      if (kind == Kind::kSharpness) {
        return smoothed(from, x, y);
      }
      if (kind == Kind::kColor) {
        gray = luma(from(x, y));
      } else if (kind == Kind::kContrast) {
        const auto sum = static_cast<double>(*at<const Total>(total));
        // NOLINTNEXTLINE(bugprone-incorrect-roundings): Pillow rounds in this way.
        gray = static_cast<int>((sum / static_cast<double>(from.area())) + 0.5);
      }
      return rgb(gray, gray, gray);
    }

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const Pixel pixel = from(x, y);
      const Pixel base = dull(from, x, y);
      return by_channel([&](int index) {
        const auto change = static_cast<float>(channel(pixel, index) - channel(base, index));
        return static_cast<int>(static_cast<float>(channel(base, index)) + (factor * change));
      });
    }
  };

  static constexpr const char* kName = "enhance";
  using Kernels = List<AddLuma, Remake<Blend>>;

  static void plan(auto& chain, const Step& step) {
    constexpr int64_t kPixelsPerItem = 16;
    Blend blend{.total = 0,
                .factor = static_cast<float>(step.numbers[1]),
                .kind = static_cast<Kind>(step.integer(0))};
    if (blend.kind == Kind::kContrast) {
      const View from = chain.read();
      const auto items = static_cast<uint32_t>(((from.area() - 1) / kPixelsPerItem) + 1);
      blend.total = chain.allocate_zeros(sizeof(Total));
      chain.add(items, AddLuma{from, blend.total, items});
    }
    chain.remake(blend);
  }
};

}  // namespace mtc::images
