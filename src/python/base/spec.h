#pragma once

#include "plan/options.h"
#include "plan/route.h"
#include "python/base/casts.h"
#include "python/base/hooks.h"

namespace mtc {

// A target device and the copy options, checked by the Python package.
struct Spec {
  Destination destination;
  Options options;
  // The destination as a torch.device.
  py::object device;
  py::frozenset exclude;
  Casts casts;
  bool convert_numpy = true;
  // The source would have pinned its batches, and has left that to us.
  bool pins = false;
  // A function to use in place of `Hooks::classify`, or null.
  py::object classify{};
};

}  // namespace mtc
