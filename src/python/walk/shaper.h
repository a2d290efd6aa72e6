#pragma once

#include <span>

#include "engine/placer.h"
#include "python/walk/walk.h"

namespace mtc {

// Adds the nodes and leaves for arrays that come out in another dtype, padded or rendered.
// See Note [Made and carried leaves].
class Shaper {
 public:
  Shaper(const Spec& spec, Walk& walk) : spec_(&spec), walk_(&walk) {}

  // Whether add_padded() can pad these items.
  static bool can_pad(std::span<const ArrayView> items);

  // add_cast() and add_padded() make the tree's last node stand for the result. Their arrays must
  // be in host memory.
  void add_cast(const ArrayView& array, c10::ScalarType dtype, bool row_major);
  // `style` is a Pad's value, multiple_of and side.
  void add_padded(std::span<const ArrayView> items, c10::ScalarType dtype, const py::tuple& style);

  // Adds the batch's next blob, which is in host memory. See Note [Programs].
  void add_blob(const ArrayView& blob);
  // Makes the last node stand for the tensor of deferred images that the Python package describes.
  void add_rendered(const py::object& description, c10::ScalarType dtype);

  // Makes the last node cast its one child, the next node, by `.to()` as the batch is handed over.
  void cast_late(c10::ScalarType dtype);
  // Makes the last node a Padded. Its values and its sizes are to follow, and then add_side().
  void open_padded();
  void add_side(const py::tuple& style);

  // The walk calls this after its last leaf.
  void finish();

 private:
  bool widens_on_device(const ArrayView& array, c10::ScalarType dtype) const;
  bool packs(const ArrayView& array, c10::ScalarType dtype) const;
  // Returns the index of the leaf.
  size_t add_made(const ArrayView& shape, bool packed, bool row_major);
  void add_carried(const ArrayView& array, c10::ScalarType dtype, bool packed, bool row_major);
  void add_sizes(std::span<const ArrayView> items, size_t rank);
  void count(const Leaf& leaf);

  const Spec* spec_;
  Walk* walk_;
  LeafList carried_;
  std::vector<Placer::Job> jobs_;
  std::vector<Renderer::Job> render_jobs_;
  size_t rendered_items_ = 0;
  // Among the carried leaves.
  std::vector<size_t> blobs_;
};

// The keys of a Padded's children.
struct PaddedKeys {
  py::str values{"values"};
  py::str sizes{"sizes"};
  py::str side{"side"};
};
const PaddedKeys& padded_keys();

}  // namespace mtc
