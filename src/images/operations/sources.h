#pragma once

#include "images/jpeg/samples.h"
#include "images/step.h"

namespace mtc::images {

// The blob is a prepared file.
struct OpenJpeg {
  static constexpr const char* kName = "jpeg";
  using Kernels = List<ToRgb>;

  static void plan(auto& chain, const Step& step) { chain.open_jpeg(step.blob); }
};

// The blob holds the pixels. The numbers are the width and the height.
struct OpenPixels {
  static constexpr const char* kName = "pixels";
  using Kernels = List<>;

  static void plan(auto& chain, const Step& step) {
    const int width = step.integer(0);
    chain.look_at({chain.address_of(step.blob), 1, width, width, step.integer(1)});
  }
};

}  // namespace mtc::images
