#pragma once

#include <optional>

#include "python/transfer/copy.h"

namespace mtc {

// Note [Who owns a batch]
// From the moment that the source returns it, a batch has one owner: the BatchQueue until next()
// returns, and then the consumer. Each step of a pull or a delivery leaves its result in the
// QueuedBatch, and runs no Python after its point of no return. Python raises Ctrl-C only between
// its own instructions, so an interrupt loses nothing, and the interrupted call can be repeated.

// One pull from a source: a batch and its copy, or an error.
struct QueuedBatch {
  QueuedBatch() = default;
  ~QueuedBatch();
  QueuedBatch(const QueuedBatch&) = delete;
  QueuedBatch& operator=(const QueuedBatch&) = delete;

  int traverse(visitproc visit, void* arg) const;

  // Whether the source has answered.
  bool is_read = false;
  // Whether the source's answer was its end.
  bool is_end = false;
  // Whether a worker packed the batch, and whether its upload began before it was asked for.
  bool is_packet = false;
  bool was_early = false;
  // Whether the batch lies in memory that the program cannot write to, as a worker's batch does.
  bool is_private = false;
  // The source's batch until the copy starts, and the moved one once that is `taken_on` a stream.
  py::object batch;
  CopyPtr copy;
  py::object error;
  std::optional<c10::Stream> taken_on;
  double source_seconds = 0;
  double copy_start_seconds = 0;
  double state_seconds = 0;
  // Totals explains pull_seconds and pull_cpu_seconds.
  double pull_seconds = 0;
  double pull_cpu_seconds = 0;
};

}  // namespace mtc
