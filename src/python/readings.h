#pragma once

#include <utility>
#include <vector>

#include "python/copy.h"

namespace mtc {

// Copies that may still be reading their sources. Dropping one would wait for the GPU.
// The GIL guards it. A copy can let go of the GIL, so no method is then in the middle of the list.
class Readings {
 public:
  void add(py::object copy) { copies_.push_back(std::move(copy)); }
  bool empty() const { return copies_.empty(); }

  // Forgets those that have let go of their sources.
  void release(bool wait) {
    for (const py::object& copy : std::vector(copies_)) {
      if (copy.cast<Copy&>().release_sources(wait)) {
        std::erase_if(copies_, [&](const py::object& each) { return each.is(copy); });
      }
    }
  }

  void clear() { const auto dropped = std::exchange(copies_, {}); }

 private:
  std::vector<py::object> copies_;
};

}  // namespace mtc
