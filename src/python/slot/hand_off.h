#pragma once

#include <memory>
#include <vector>

#include "python/base/spec.h"
#include "python/transfer/copy.h"
#include "sources/slot_file.h"

namespace mtc {

// A worker's batch that has reached the training process, and is still in its slot. Dropping the
// packet frees the slot.
struct Packet {
  py::object channel;
  std::shared_ptr<Slot> slot;
  py::list objects;
  // Whether the loader would have pinned the batch.
  bool pin;
};

struct PackedBatch {
  std::shared_ptr<Slot> slot;
  // The keys and the other objects, which travel by pickle.
  py::list objects;
  // For each hole, a writable memoryview of its place, or None if it has none in the block.
  py::list hole_views;
};

// A worker calls this to write the batch into a slot. `holes` are tensors in the batch that hold no
// values yet, and get a place for the caller to fill. The slot is null if the batch has no array to
// pack.
PackedBatch pack_batch(const std::shared_ptr<SlotFile>& file, py::handle batch, const Spec& spec,
                       const py::list& holes, bool even_empty);

// Page-locks the slot for the spec's GPU, unless it is locked already. Throws if CUDA refuses.
void pin_slot(Slot& slot, const Spec& spec);

Walk walk_slot(std::shared_ptr<Slot> slot, const py::list& objects, const Spec& spec,
               bool move_objects);

}  // namespace mtc
