#pragma once

#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/device_work.h"
#include "engine/early_upload.h"
#include "engine/output_memory.h"
#include "engine/renderer.h"
#include "plan/leaf.h"
#include "python/base/spec.h"
#include "python/walk/tree.h"
#include "sources/block.h"
#include "sources/slot_file.h"

namespace mtc {

// The owners of the leaves' memory. Destroying them needs the GIL.
struct Sources {
  std::vector<py::object> tensors;
  std::vector<py::object> arrays;
  std::shared_ptr<Slot> slot;
  // The sizes of padded items.
  std::vector<std::vector<int64_t>> numbers;
  // The tensors' memory, for a copy that outlives its call: `tensor.data = ...` would free it.
  std::vector<c10::Storage> storages;
};

// The arrays of a batch by route, and the bytes of those that the engine moves.
struct Tally {
  int64_t packed = 0;
  int64_t large = 0;
  int64_t own_to = 0;
  int64_t bytes = 0;
  int64_t made_images = 0;
  int64_t decoded_files = 0;
  int64_t redone_images = 0;
  std::set<std::string> own_to_types;
};

// A batch taken apart.
struct Walk {
  Tree tree;
  LeafList leaves;
  std::vector<std::shared_ptr<DeviceWork>> device_work;
  // Null unless the batch has deferred images.
  std::shared_ptr<Rendering> rendering;
  std::shared_ptr<const OutputMemory> output_memory;
  std::shared_ptr<EarlyUpload> early;
  Sources sources;
  // The results of the leaves' own `.to()`.
  std::vector<py::object> moved;
  // The GPUs whose current streams may still be writing some of `moved` to the host.
  std::vector<c10::DeviceIndex> downloading;
  Tally tally;
};

// Runs the `.to()` of every leaf that the engine cannot move. An error names the leaf's path.
Walk walk_batch(py::handle batch, const Spec& spec);

// The walk of a DataLoader's worker. It takes the plain arrays in host memory, and leaves all else
// as it is.
Walk walk_for_hand_off(py::handle batch, const Spec& spec);

// Opens only the containers. Every tensor stays in the tree as an ordinary object.
Tree outline_of(py::handle batch, const py::frozenset& exclude);

// Walks a worker's block. With `move_objects`, the objects beside it are walked as parts of the
// batch.
Walk walk_block(BlockReader block, Origin origin, const py::list& objects, const Spec& spec,
                bool move_objects);

}  // namespace mtc
