#include "python/slot/hand_off.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "device/backends.h"
#include "device/trace.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"
#include "sources/block.h"

namespace mtc {
namespace {

std::vector<OutlineNode> block_outline(const Tree& tree, py::list& objects) {
  ska::flat_hash_map<PyObject*, uint32_t> indexes;
  const auto index_of = [&](const py::object& object) {
    if (!object) {
      return kNoObject;
    }
    const auto [entry, is_new] = indexes.emplace(object.ptr(), objects.size());
    if (is_new) {
      objects.append(object);
    }
    return entry->second;
  };
  std::vector<OutlineNode> outline;
  outline.reserve(tree.nodes().size());
  for (const Node& node : tree.nodes()) {
    outline.push_back({.kind = static_cast<uint32_t>(node.kind),
                       .children = node.children,
                       .key = index_of(node.key),
                       .object = index_of(node.object)});
  }
  return outline;
}

}  // namespace

PackedBatch pack_batch(const std::shared_ptr<SlotFile>& file, py::handle batch, const Spec& spec,
                       const py::list& holes, bool even_empty) {
  Walk walk = walk_for_hand_off(batch, spec);
  PackedBatch packed;
  if (walk.leaves.size() == 0 && !even_empty) {
    return packed;
  }
  const TraceRange range("mtc_loader::pack");
  std::vector<size_t> hole_leaves;
  for (const py::handle hole : holes) {
    const void* data = tensor_of(hole.ptr()).const_data_ptr();
    const auto leaf = std::ranges::find_if(
        walk.leaves, [&](const Leaf& found) { return found.data == data && !found.packed; });
    hole_leaves.push_back(leaf - walk.leaves.begin());
    if (leaf != walk.leaves.end()) {
      leaf->data = nullptr;
    }
  }
  const std::vector<OutlineNode> outline = block_outline(walk.tree, packed.objects);
  const BlockWriter writer(outline, walk.leaves, spec.options);
  without_gil([&] {
    packed.slot = file->take(writer.bytes());
    writer.write(packed.slot->memory().data());
  });
  for (const size_t leaf : hole_leaves) {
    if (leaf == walk.leaves.size()) {
      packed.hole_views.append(py::none());
    } else {
      packed.hole_views.append(py::memoryview::from_memory(
          packed.slot->memory().data() + writer.offset_of(leaf), walk.leaves[leaf].bytes));
    }
  }
  return packed;
}

void pin_slot(Slot& slot, const Spec& spec) {
  Mapping& memory = slot.memory();
  if (!memory.pinned()) {
    without_gil([&] { memory.pin(device_for(spec.destination.device)); });
  }
}

Walk walk_slot(std::shared_ptr<Slot> slot, const py::list& objects, const Spec& spec,
               bool move_objects) {
  const Mapping& memory = slot->memory();
  const bool is_readable = memory.pinned() || !spec.destination.device.is_cuda();
  Walk walk = walk_block(BlockReader(memory.view(), objects.size()),
                         is_readable ? Origin::kBlock : Origin::kHost, objects, spec, move_objects);
  walk.sources.slot = std::move(slot);
  return walk;
}

}  // namespace mtc
