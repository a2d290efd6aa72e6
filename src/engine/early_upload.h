#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "sources/slot_file.h"

namespace mtc {

// Note [Early uploads]
// A worker's batch lies in its slot as the buffers that it will have on the target. So these can be
// uploaded before anybody has asked for the batch, without Python and without its structure. Such
// an upload is only a cache. The batch's transfer is planned as ever, and where it would copy just
// those bytes of that slot into a new buffer, it takes the uploaded one. The lease keeps the bytes
// unchanged meanwhile. Both use the free lane and its pool, so later work in that lane needs no
// wait.

// The buffers of one finished batch, on the target or on their way. One thread at a time may use
// it.
class EarlyUpload {
 public:
  // Pins the slot, and queues the copies. If it throws, none of them is still running.
  EarlyUpload(std::unique_ptr<SlotLease> lease, Device& target);
  // Waits for the copies.
  ~EarlyUpload();
  EarlyUpload(const EarlyUpload&) = delete;
  EarlyUpload& operator=(const EarlyUpload&) = delete;

  // The buffer that gets exactly these bytes of the slot, once. A null storage if there is none.
  c10::Storage take(const std::byte* from, int64_t bytes);
  // Follows all of the copies.
  const EventPtr& end() const { return end_; }

 private:
  struct Uploaded {
    std::span<const std::byte> from;
    c10::Storage storage;
  };

  std::unique_ptr<SlotLease> lease_;
  DeviceStream lane_;
  // In the order of their sources' addresses.
  std::vector<Uploaded> buffers_;
  EventPtr end_;
};

}  // namespace mtc
