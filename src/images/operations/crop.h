#pragma once

#include "images/step.h"

namespace mtc::images {

// The numbers are a box, and the pixel that fills what lies outside the image.
struct Crop {
  struct Frame {
    int left;
    int top;
    Pixel fill;

    MTC_PORTABLE Pixel operator()(const View& from, int x, int y) const {
      return from.holds(x - left, y - top) ? from(x - left, y - top) : fill;
    }
  };

  static constexpr const char* kName = "crop";
  using Kernels = List<Remake<Frame>>;

  static void plan(auto& chain, const Step& step) {
    const Box box = step.box(0);
    const View whole = chain.view();
    // Where the box misses the image, this is one pixel outside the box.
    const int left = clamped(box.left, 0, whole.width - 1);
    const int top = clamped(box.top, 0, whole.height - 1);
    const Box inside{left, top, clamped(box.right(), left + 1, whole.width) - left,
                     clamped(box.bottom(), top + 1, whole.height) - top};
    chain.look_at(whole.part(inside));
    if (left != box.left || top != box.top || inside.area() != box.area()) {
      const auto fill = static_cast<Pixel>(step.integer(4));
      chain.remake(box.width, box.height, Frame{left - box.left, top - box.top, fill});
    }
  }
};

// The numbers say whether to mirror the columns, whether the rows, and whether to then swap the
// two.
struct Transpose {
  static constexpr const char* kName = "transpose";
  using Kernels = List<>;

  static void plan(auto& chain, const Step& step) {
    View view = chain.view();
    if (step.integer(0) != 0) {
      view.origin = view.address(view.width - 1, 0);
      view.across = -view.across;
    }
    if (step.integer(1) != 0) {
      view.origin = view.address(0, view.height - 1);
      view.down = -view.down;
    }
    if (step.integer(2) != 0) {
      std::swap(view.across, view.down);
      std::swap(view.width, view.height);
    }
    chain.look_at(view);
  }
};

}  // namespace mtc::images
