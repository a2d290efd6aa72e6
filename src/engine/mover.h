#pragma once

#include <vector>

#include "device/device.h"
#include "engine/copy_queue.h"

namespace mtc {

// Note [Moving outputs]
// An output comes from a lane's pool, and use_on() keeps the lane from reusing it too soon. Where
// the allocator cannot be relied on for that, the hand-over copies each output into memory of the
// consumer's own stream, which needs no such care. The lanes wait for that copy, and so may reuse
// the old memory at once. It costs a copy within the GPU, and later uploads begin only when the
// consumer's stream has come this far.

// Gives storages new memory with the same bytes. The consumer's stream must be ordered after
// whatever fills them. If it throws, each storage still has its bytes.
class Mover {
 public:
  // `pools` are the streams that the storages were allocated for.
  Mover(const DeviceStream& consumer, std::vector<c10::Stream> pools)
      : consumer_(consumer), pools_(std::move(pools)), copies_(consumer) {}

  void add(const c10::Storage& storage);
  void flush();
  // After flush(): follows all copies. Null if there were none.
  const EventPtr& copied() const { return copied_; }

 private:
  struct Move {
    c10::Storage storage;
    c10::Storage fresh;
  };

  DeviceStream consumer_;
  std::vector<c10::Stream> pools_;
  CopyQueue copies_;
  std::vector<Move> moves_;
  int64_t bytes_ = 0;
  EventPtr copied_;
};

}  // namespace mtc
