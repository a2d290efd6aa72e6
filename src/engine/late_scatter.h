#pragma once

#include <span>
#include <utility>
#include <vector>

#include "device/device.h"
#include "engine/block_reserve.h"

namespace mtc {

// Note [Scattering at the hand-over]
// Memory that one stream fills and another uses costs an event at every free. So a prefetched batch
// uploads only its carriers, which are the packed buffers, and its outputs point into those at
// first. The hand-over gives each output a block of the consumer's own pool, and fills them all by
// one kernel in the consumer's stream. The order of that stream then makes every block safe.

// Carriers that a kernel in the consumer's stream may still be reading. Their owner keeps them
// until it has run, because a recordStream costs an event for each, and PyTorch forgets any that it
// gets while some thread captures a graph.
class HeldCarriers {
 public:
  HeldCarriers(std::vector<c10::Storage> storages, const DeviceStream& reader, EventPtr read_until)
      : storages_(std::move(storages)), reader_(reader), read_until_(std::move(read_until)) {}
  // If they are still in use, this has the free lane wait, which alone can reuse them.
  ~HeldCarriers();
  HeldCarriers(const HeldCarriers&) = delete;
  HeldCarriers& operator=(const HeldCarriers&) = delete;

  bool are_in_use();

 private:
  std::vector<c10::Storage> storages_;
  DeviceStream reader_;
  // Null once it has passed.
  EventPtr read_until_;
};

// Gives each of the outputs that is not null a block of `where`'s pool, and copies its bytes there
// in that stream. The result follows the copies. `reserve` may be null. Throws LeafFailure with the
// output's index if a block cannot be had, and then changes no output.
EventPtr scatter_late(std::span<const c10::Storage> outputs, const DeviceStream& where,
                      BlockReserve* reserve);

}  // namespace mtc
