#pragma once

#include <cstring>
#include <type_traits>

#include "images/operations/affine.h"
#include "images/operations/blur.h"
#include "images/operations/channels.h"
#include "images/operations/crop.h"
#include "images/operations/enhance.h"
#include "images/operations/hue.h"
#include "images/operations/output.h"
#include "images/operations/resize.h"
#include "images/operations/sources.h"
#include "images/operations/tables.h"

namespace mtc::images {

// Note [Passes and stages]
// An operation plans a step as passes. A pass calls one kernel, which is a small struct, for each
// of its independent items. The n-th passes of all images are a stage, and a stage is one launch.
// So the launches grow with the longest list of steps, and not with the number of images.

// A step names its operation by the place in this list.
using Operations = List<OpenJpeg, OpenPixels, Crop, Transpose, Resize, Affine, Point, Spread,
                        Enhance, Hue, Permute, Blur, Write, Paste>;

// An item is four bytes.
struct Clear {
  Address memory;

  MTC_PORTABLE void operator()(uint32_t item) const { at<uint32_t>(memory)[item] = 0; }
};

template <typename... Left, typename... Right>
constexpr List<Left..., Right...> operator+(List<Left...> /*left*/, List<Right...> /*right*/) {
  return {};
}

template <typename... Each>
constexpr auto kernels_of(List<Each...> /*operations*/) {
  return (List<Clear>{} + ... + typename Each::Kernels{});
}

// The inverse transform needs so many registers that it has a launch of its own.
using TransformKernels = List<InverseTransform>;
using PixelKernels = decltype(kernels_of(Operations{}));

template <typename Wanted, typename... Each>
constexpr uint32_t index_of(List<Each...> /*list*/) {
  static_assert((std::is_same_v<Wanted, Each> || ...), "no operation lists this kernel");
  uint32_t index = 0;
  static_cast<void>(((std::is_same_v<Wanted, Each> || (++index, false)) || ...));
  return index;
}

// The items that one block of GPU threads takes.
inline constexpr uint32_t kTileItems = 1024;

struct Pass {
  // Its place among the tiles of its stage.
  uint32_t first_tile;
  uint32_t items;
  uint32_t kernel;
  std::array<uint64_t, 12> arguments;
};

// Calls `visit` with the pass's kernel.
template <typename... Each, typename Visit>
MTC_PORTABLE void visit_kernel(List<Each...> /*list*/, const Pass& pass, Visit visit) {
  const auto as = [&](auto kernel) {
    const auto words = pass.arguments;  // A GPU would otherwise load them byte by byte.
    memcpy(static_cast<void*>(&kernel), &words, sizeof(kernel));
    visit(kernel);
    return true;
  };
  const uint32_t wanted = pass.kernel;
  uint32_t index = 0;
  static_cast<void>(((index++ == wanted && as(Each{})) || ...));
}

}  // namespace mtc::images
