#pragma once

#include <memory>
#include <optional>

#include "engine/transfer.h"
#include "python/base/runtime.h"
#include "python/base/spec.h"
#include "python/transfer/write_watch.h"
#include "python/walk/walk.h"

namespace mtc {

// Declares that the stream, which is the current one, will use every tensor in the batch.
void use_on(py::handle batch, const DeviceStream& consumer, bool tracked);

// What a caller knows about one copy, beyond its options.
struct Circumstances {
  bool background = true;
  // No queued GPU work writes to the batch's host memory.
  bool settled = false;
  // This process has initialised CUDA, and did not inherit that through a fork.
  bool cuda_in_use = false;
  // See Note [Uploads in the caller's stream].
  bool stream_is_idle = false;
  bool pin_results = false;
  // The result is the batch as it was before a worker packed it.
  bool restore = false;
};

// The Python side of one transfer. It owns every object that needs the GIL to be freed.
// ready() and release_sources() may run beside any other method; the others take turns.
class Copy : public OwnedByProcess {
 public:
  Copy(Walk walk, const Spec& spec, Circumstances circumstances,
       std::shared_ptr<const File> file = nullptr);
  // Waits until nothing reads the sources or writes memory that is about to be freed. A download is
  // left to the engine instead.
  ~Copy();
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;

  // From now on, a write to a tensor that the copy is still reading makes it fail.
  void watch_sources();
  // Does or waits for the CPU's part of the work.
  void send();
  bool ready();
  // Waits until the result is complete, and returns it.
  py::object get();
  // Returns the result at once, although its tensors may not hold their values yet.
  py::object peek();

  // Does ahead of time the work that take() would wait for on the host. Any error is left for
  // take().
  void prepare();
  // Does the wait on the host that take() begins with. It raises only what a signal handler raises.
  void await_handover();
  // Hands the result over, once. On a GPU, the current stream waits for it and the host does not.
  py::object take();

  // Takes the result, and writes it into `out` on the current stream. get() then returns that.
  void write_to(py::handle out);

  // Releases the sources once nothing reads them, and returns whether they are released.
  bool release_sources(bool wait);

  // Follows take(). See Note [Scattering at the hand-over].
  std::unique_ptr<HeldCarriers> take_carriers() { return std::move(carriers_); }

  // Shows the garbage collector the Python objects that the copy holds. No other method may be
  // running.
  int traverse(visitproc visit, void* arg) const;

  bool reads_sources() { return transfer_->reads_sources(); }
  bool in_callers_stream() const { return transfer_->in_callers_stream(); }
  Device& target() const { return *start_.device; }
  const Tally& tally() const { return tally_; }
  // The time spent staging after the constructor had returned.
  double background_seconds() const;
  // A stopwatch for the wait that take() has put into the stream, or null if the copy was complete
  // by then.
  StopwatchPtr take_stream_wait() { return std::move(stream_wait_); }

 private:
  void require_own_process() const;
  void raise_any_error();
  void raise_if_written();
  void await_values();
  Results& results();
  void build();
  void order_before(const DeviceStream& consumer);
  void note_late_work(const DeviceStream& consumer);
  py::object get_after_late_work(const DeviceStream& consumer);
  // Without `tracked`, the outputs are copied again, so the consumer's stream must wait first.
  void hand_to(const DeviceStream& consumer, bool tracked);

  Tally tally_;
  py::object rebuild_for_;
  py::frozenset exclude_;
  DeviceStream start_;
  Tree tree_;
  Sources sources_;
  std::vector<py::object> moved_;
  // The rebuild waits for it.
  std::shared_ptr<Rendering> rendering_;
  // These events follow the leaves' own `.to()` calls, in the streams that those were queued in.
  c10::SmallVector<EventPtr, 1> moves_done_;
  std::shared_ptr<Transfer> transfer_;
  std::optional<Results> results_;
  std::unique_ptr<HeldCarriers> carriers_;
  // The stream of the last call of take().
  std::optional<c10::Stream> tried_on_;
  // Null unless the copy reads tensors after start_copy() has returned.
  std::shared_ptr<WriteWatch> watch_;
  py::object result_;
  StopwatchPtr stream_wait_;
  // This event follows the work that was queued in the caller's stream to complete the result.
  EventPtr late_work_;
  std::optional<c10::Stream> late_stream_;
  bool handed_ = false;
  bool taken_ = false;
};

using CopyPtr = OwnProcessPtr<Copy>;

}  // namespace mtc
