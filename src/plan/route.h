#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <cstdint>

#include "plan/limits.h"
#include "plan/options.h"

namespace mtc {

enum class Route : uint8_t {
  kPacked,     // shares a copy with its neighbours
  kLarge,      // has a buffer to itself
  kOwnTo,      // is moved by its own `.to()`
  kUntouched,  // comes back as the same object
};

struct Destination {
  c10::Device device = c10::kCPU;
  // Whether a tensor that is already on the device is copied all the same.
  bool always_copy = false;
};

struct LeafFacts {
  c10::Device device = c10::kCPU;
  int64_t bytes = 0;
  // Its bytes are its whole meaning: no subclass, autograd history, lazy sign or special layout.
  bool plain = true;
  // It cannot be the result as it stands: it is no tensor, or lacks the strides that were asked
  // for.
  bool must_convert = false;
};

inline Route choose_route(const LeafFacts& leaf, const Destination& to, const Options& options) {
  if (leaf.device == to.device && !to.always_copy && !leaf.must_convert) {
    return Route::kUntouched;
  }
  const bool upload = leaf.device.is_cpu() && to.device.is_cuda();
  const bool download = leaf.device.is_cuda() && to.device.is_cpu();
  const bool on_host = leaf.device.is_cpu() && to.device.is_cpu();
  if (!leaf.plain || !(upload || download || on_host)) {
    return Route::kOwnTo;
  }
  // A GPU gathers only into pinned memory.
  const bool can_pack = options.pack && (!download || options.pinned_staging);
  const bool small = leaf.bytes <= std::min(kMaxPackedLeafBytes, options.chunk_bytes);
  return can_pack && small ? Route::kPacked : Route::kLarge;
}

}  // namespace mtc
