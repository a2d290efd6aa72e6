#pragma once

#include <c10/util/SmallVector.h>

#include "engine/request.h"

namespace mtc {

// The GPU work that a request's sources depend on, as queued at the time of the call.
class Producers {
 public:
  // Runs on the caller's thread. Marks the host leaves that are pinned or still filling.
  explicit Producers(Request& request);

  // Adds the copies that set the request's GPU leaves aside. See Note [Downloads].
  void follow_set_aside(const Request& request);
  // If not, downloads read their sources, and so belong in the caller's stream.
  bool follows_set_aside() const { return follows_set_aside_; }

  // Whether the CPU has to read something that this work writes, and so must wait for it.
  bool blocks_host() const { return blocks_host_; }
  bool finished() const;

  // Makes the device's ordered lane wait for its part of the work.
  void order_lane(Device& device) const;

 private:
  struct Pending {
    Device* device;
    EventPtr event;
  };

  void capture(const DeviceStream& producer);
  void capture_for_gpu_target(Request& request);
  void capture_for_host_target(const Request& request, const DeviceStream& gpu);

  c10::SmallVector<Pending, 1> pending_;
  bool blocks_host_ = false;
  bool follows_set_aside_ = false;
};

}  // namespace mtc
