#pragma once

#include <memory>
#include <vector>

#include "python/copy.h"
#include "python/spec.h"
#include "sources/slot_file.h"

namespace mtc {

// In the trainer: a batch that is still in its slot. Dropping it frees the slot.
struct Packet {
  py::object channel;
  std::shared_ptr<Slot> slot;
  py::list objects;
  // Whether its loader would have pinned it.
  bool pin;
};

struct PackedBatch {
  std::shared_ptr<Slot> slot;
  // The keys and the other objects, which travel by pickle.
  py::list objects;
  // For each hole, a writable memoryview of its place, or None if it has none in the block.
  py::list hole_views;
};

// In a worker: writes the batch into a slot. `holes` are tensors in it that hold no values yet, and
// get a place for the caller to fill. The slot is null if the batch has no array to pack.
PackedBatch pack_batch(const std::shared_ptr<SlotFile>& file, py::handle batch, const Spec& spec,
                       const py::list& holes, bool even_empty);

// In the trainer: page-locks the slot for the spec's GPU, unless it has been. Throws if it cannot.
void pin_slot(Slot& slot, const Spec& spec);

Walk walk_slot(std::shared_ptr<Slot> slot, const py::list& objects, const Spec& spec,
               bool move_objects);

}  // namespace mtc
