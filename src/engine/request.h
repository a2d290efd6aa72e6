#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "device/device.h"
#include "engine/block_reserve.h"
#include "engine/device_work.h"
#include "engine/early_upload.h"
#include "engine/output_memory.h"
#include "plan/leaf.h"
#include "plan/options.h"
#include "sources/file.h"

namespace mtc {

inline bool holds(const DeviceStream& gpu, const Leaf& leaf) {
  return leaf.origin == Origin::kDevice && leaf.device == gpu.device->id().index();
}

// Note [Uploads in the caller's stream]
// Beside a short step, a lane costs more than a small copy: the driver's code for copies and for
// waits is cold, and memory that crosses streams needs events when it is freed. If the caller's
// stream is idle, there is nothing for the copy to overlap with either. The outputs then come from
// that stream's pool, and one kernel in it fills them from the staging block.

// How small leaves come to have memory of their own, where outputs are to be independent.
enum class Separation : uint8_t {
  kOnLane,      // They travel packed, and a kernel in the lane scatters them.
  kAtHandOver,  // They travel packed. See Note [Scattering at the hand-over].
  kInLayout,    // Each has its own buffer from the start.
};

// What to copy, and where to. Whoever makes one keeps the leaves' memory alive until
// Transfer::reads_sources() is false.
struct Request {
  LeafList leaves{};
  Options options{};
  DeviceStream target;
  // For a host target: the GPUs that hold leaves, or whose work may be filling pinned ones.
  std::vector<DeviceStream> gpus{};
  std::shared_ptr<const File> file{};
  // No queued work writes to any leaf in host memory.
  bool settled = false;
  bool inference_mode = false;
  // For a host target: the GPU to pin all results for.
  Device* pin_results_for = nullptr;
  // Allocate from the pool of the caller's stream if that is idle. See Note [Which pool].
  bool prefer_callers_pool = false;
  // The caller has found its stream idle, and outside a capture. A transfer that needs more than
  // the caller's own staging takes this back. See Note [Uploads in the caller's stream].
  bool in_callers_stream = false;
  // The transfer changes this to kInLayout where packing would gain nothing.
  Separation separation = Separation::kOnLane;
  // The engine sets this. See Note [The reserve].
  std::shared_ptr<BlockReserve> reserve{};
  // Null stands for fresh memory.
  std::shared_ptr<const OutputMemory> output_memory{};
  // It follows the scatter, and so finds each leaf in its output.
  std::vector<std::shared_ptr<DeviceWork>> device_work{};
  // For leaves in a worker's block: those of its buffers that are on the target, or on their way.
  std::shared_ptr<EarlyUpload> early{};
  // Is called, on any thread, if staging ends after start().
  std::function<void()> on_staged{};

  // The one that staged bytes travel in.
  c10::Stream staging_stream() const {
    return in_callers_stream ? target.stream : target.device->stream(Lane::kFree);
  }

  bool downloads() const {
    return !gpus.empty() && std::ranges::any_of(leaves, [](const Leaf& leaf) {
      return leaf.origin == Origin::kDevice;
    });
  }

  // The GPU that holds a leaf of Origin::kDevice.
  const DeviceStream& home_of(const Leaf& leaf) const {
    for (const DeviceStream& gpu : gpus) {
      if (holds(gpu, leaf)) {
        return gpu;
      }
    }
    throw std::logic_error("a leaf is on a device that its request does not list");
  }
};

// A failure that one leaf is to blame for.
class LeafFailure : public std::exception {
 public:
  // Takes the exception that is being handled as its cause.
  explicit LeafFailure(size_t leaf) : leaf_(leaf), cause_(std::current_exception()) {}

  const char* what() const noexcept override { return "a leaf could not be copied"; }
  size_t leaf() const { return leaf_; }
  const std::exception_ptr& cause() const { return cause_; }

 private:
  size_t leaf_;
  std::exception_ptr cause_;
};

}  // namespace mtc
