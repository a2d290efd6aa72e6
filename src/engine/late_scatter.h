#pragma once

#include <span>
#include <vector>

#include "device/device.h"
#include "engine/block_reserve.h"

namespace mtc {

// Note [Scattering at the hand-over]
// Memory that one stream fills and another uses costs an event at every free. So a prefetched batch
// uploads only its carriers, which are the packed buffers, and its outputs point into those at
// first. The hand-over gives each output a block of the consumer's own pool, and fills them all by
// one kernel in the consumer's stream. The order of that stream then makes every block safe.

// Carriers that a kernel in the consumer's stream may still be reading. PyTorch forgets each
// recordStream that it gets while any thread captures a graph, so their owner keeps them until
// `read_until` has passed.
struct HeldCarriers {
  std::vector<c10::Storage> storages;
  EventPtr read_until;
};

// Gives each of the outputs that is not null a block of `where`'s pool, and copies its bytes there
// in that stream. The result follows the copies. `reserve` may be null. Throws LeafFailure with the
// output's index if a block cannot be had, and then changes no output.
EventPtr scatter_late(std::span<const c10::Storage> outputs, const DeviceStream& where,
                      BlockReserve* reserve);

}  // namespace mtc
