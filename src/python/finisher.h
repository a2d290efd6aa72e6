#pragma once

#include "python/entry.h"

namespace mtc {

// Declares that the stream, which is the current one, will use every tensor in the batch.
void use_on(py::handle batch, const DeviceStream& consumer, bool tracked);

// The last steps of a prefetcher's batch, on the consumer's thread: `transform`, and then `out`.
class Finisher {
 public:
  // `steps` holds the transform and `out`, of which one may be None.
  // After an interrupt it can be repeated, unless the entry is `spent`.
  py::object finish(Entry& entry, Copy& copy, const py::tuple& steps);

  // The next transform first waits for all that the consumer has queued, such as its constants.
  void follow_consumer() { follows_consumer_ = true; }
  bool has_transformed() const { return has_transformed_; }

 private:
  void transform(Entry& entry, Copy& copy, py::handle function, const DeviceStream& consumer);

  bool follows_consumer_ = true;
  bool has_transformed_ = false;
};

}  // namespace mtc
