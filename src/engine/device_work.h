#pragma once

#include "device/device.h"

namespace mtc {

class Layout;
class Results;
struct Request;

// Work on the target that follows a transfer's copies and comes before its last event, so that
// whoever waits for the transfer waits for the work too. Either method may throw.
class DeviceWork {
 public:
  virtual ~DeviceWork() = default;

  // Notes the addresses that it needs. The results may be taken away before queue().
  virtual void plan(const Request& request, const Layout& layout, Results& results) = 0;
  // Is not called if the transfer has failed.
  virtual void queue(const DeviceStream& lane) = 0;
};

}  // namespace mtc
