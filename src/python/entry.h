#pragma once

#include <functional>
#include <optional>

#include "python/copy.h"

namespace mtc {

// Note [Who owns a batch]
// From the moment that the source returns it, a batch has one owner: its Entry until put(), the
// Mailbox until next(), and then the consumer. Each of those moves is one call, which runs no
// Python after its point of no return. Python raises Ctrl-C only between its own instructions, so
// an interrupt finds the batch with one owner or the next, and the interrupted call can be
// repeated.

// One pull from a source.
struct Entry {
  // Stores the iterator's next batch, its error or its end. Ctrl-C passes through, and stores none.
  void read_from(py::handle iterator);
  // Stores the copy that the function starts, or its error. Ctrl-C passes through here too.
  // With `takes_early`, it stores the finished batch where it can.
  void start_copy(const std::function<CopyPtr()>& start, bool takes_early = false);
  // For an error that nobody will receive.
  void drop_error();

  bool read = false;
  bool ended = false;
  bool posted = false;
  bool from_worker = false;
  py::object batch = py::none();
  // By the time of put(), one of these four is set. The last is for the consumer to start.
  py::object copy = py::none();
  OwnProcessPtr<EarlyBatch> early;
  py::object error = py::none();
  std::function<CopyPtr()> late_copy;
  // For a Finisher: `batch` is on the device, and its work is queued in that stream.
  bool taken = false;
  std::optional<c10::Stream> taken_on;
  // The transform has been called, and has not returned.
  bool spent = false;
  double source_seconds = 0;
  double start_seconds = 0;
  double state_seconds = 0;
  // The part of the pull in which the source waited, or ran code that is not ours.
  double sources_own_seconds = 0;
  // The rest, if our thread spent it in Python, and the most CPU time that it can have taken.
  double pull_seconds = 0;
  double pull_cpu_seconds = 0;
};

}  // namespace mtc
