#pragma once

#include <array>
#include <cmath>

#include "images/step.h"

namespace mtc::images {

// Pillow's affine transform. The numbers are the new width and height, the filter as Pillow numbers
// it, the pixel that fills the rest, and the matrix. No place of the output maps beyond 32,768.
struct Affine {
  static constexpr int kNearest = 0;
  static constexpr int kCubic = 3;
  using Matrix = std::array<double, 6>;

  // Without a shear or a turn, Pillow finds the nearest pixels by repeated addition, whose errors
  // add up. This kernel's one item lists them for one direction.
  struct ListPlaces {
    Address places;
    double first;
    double step;
    int count;

    MTC_PORTABLE void operator()(uint32_t /*item*/) const {
      double place = first;
      for (int index = 0; index < count; ++index) {
        at<int>(places)[index] = place < 0 ? -1 : static_cast<int>(place);
        place += step;
      }
    }
  };

  struct Listed {
    Address columns;
    Address rows;
    Pixel fill;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const int column = at<const int>(columns)[x];
      const int row = at<const int>(rows)[y];
      return from.holds(column, row) ? from(column, row) : fill;
    }
  };

  // The matrix has 16 bits of fraction.
  struct Nearest {
    std::array<int64_t, 6> matrix;
    Pixel fill;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const auto column = static_cast<int>(((matrix[0] * x) + (matrix[1] * y) + matrix[2]) >> 16);
      const auto row = static_cast<int>(((matrix[3] * x) + (matrix[4] * y) + matrix[5]) >> 16);
      return from.holds(column, row) ? from(column, row) : fill;
    }
  };

  struct Smooth {
    Matrix matrix;
    Pixel fill;
    bool is_cubic;

    // The value at `t`, between `value(0)` and `value(1)`.
    template <typename Value>
    MTC_PORTABLE double between(double t, Value value) const {
      const double b = value(0);
      const double c = value(1);
      if (!is_cubic) {
        return b + ((c - b) * t);
      }
      const double a = value(-1);
      const double d = value(2);
      return b + (t * (-a + c + (t * ((2 * (a - b)) + c - d + (t * (-a + b - c + d))))));
    }

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      const double u = (matrix[0] * (x + 0.5)) + (matrix[1] * (y + 0.5)) + matrix[2];
      const double v = (matrix[3] * (x + 0.5)) + (matrix[4] * (y + 0.5)) + matrix[5];
      if (u < 0 || u >= from.width || v < 0 || v >= from.height) {
        return fill;
      }
      const auto column = static_cast<int>(std::floor(u - 0.5));
      const auto row = static_cast<int>(std::floor(v - 0.5));
      return by_channel([&](int index) {
        return static_cast<int>(between(v - 0.5 - row, [&](int down) {
          return between(u - 0.5 - column, [&](int across) {
            return channel(from.nearest(column + across, row + down), index);
          });
        }));
      });
    }
  };

  static constexpr const char* kName = "affine";
  using Kernels = List<ListPlaces, Remake<Listed>, Remake<Nearest>, Remake<Smooth>>;

  static void plan(auto& chain, const Step& step) {
    const int width = step.integer(0);
    const int height = step.integer(1);
    const auto fill = static_cast<Pixel>(step.integer(3));
    Matrix m{};
    std::copy_n(step.numbers.begin() + 4, m.size(), m.begin());
    if (step.integer(2) != kNearest) {
      chain.remake(width, height, Smooth{m, fill, step.integer(2) == kCubic});
    } else if (m[1] == 0 && m[3] == 0) {
      const auto list = [&](double offset, double scale, int count) {
        const Address places = chain.allocate(count * sizeof(int));
        chain.prepare(1, ListPlaces{places, offset + (scale * 0.5), scale, count});
        return places;
      };
      chain.remake(width, height, Listed{list(m[2], m[0], width), list(m[5], m[4], height), fill});
    } else {
      m[2] = m[2] + (m[0] * 0.5) + (m[1] * 0.5);
      m[5] = m[5] + (m[3] * 0.5) + (m[4] * 0.5);
      Nearest nearest{.matrix = {}, .fill = fill};
      std::transform(m.begin(), m.end(), nearest.matrix.begin(), [](double value) {
        return static_cast<int64_t>(std::floor((value * 65536) + 0.5));
      });
      chain.remake(width, height, nearest);
    }
  }
};

}  // namespace mtc::images
