#pragma once

#include <c10/core/MemoryFormat.h>

#include <vector>

#include "python/base/hooks.h"

namespace mtc {

// The quick test behind enforce_contiguity. `passes` may be false for arguments that are fine, and
// Python then checks them exactly.
struct ContiguityCheck {
  c10::MemoryFormat format = c10::MemoryFormat::Contiguous;
  // Whether to pass over each named parameter, and the arguments that go to *args and **kwargs.
  std::vector<bool> skipped_positions;
  bool skips_other_positions = false;
  py::dict skipped_keywords;
  bool skips_other_keywords = false;
  // Types that are known to hold no tensor. Python adds types as it meets them.
  py::set opaque_types;

  bool passes(const py::tuple& args, const py::dict& kwargs) const;
};

}  // namespace mtc
