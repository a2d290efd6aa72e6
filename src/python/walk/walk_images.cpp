// What the walk does with a tensor of deferred images. See Note [Programs].

#include <cstring>
#include <stdexcept>

#include "python/base/gil.h"
#include "python/walk/walker.h"

namespace mtc {
namespace {

// A blob travels in the widest dtype that divides it, which aligns it for its own elements.
ArrayView view_of_blob(py::handle blob, int64_t& length) {
  static constexpr int64_t kStride = 1;
  const int64_t bytes = PyBytes_GET_SIZE(blob.ptr());
  constexpr std::array kDtypes{c10::kLong, c10::kInt, c10::kShort, c10::kByte};
  const c10::ScalarType dtype = *std::ranges::find_if(
      kDtypes, [&](c10::ScalarType each) { return bytes % c10::elementSize(each) == 0; });
  const auto element_size = static_cast<int64_t>(c10::elementSize(dtype));
  length = bytes / element_size;
  return {.data = reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(blob.ptr())),
          .dtype = dtype,
          .sizes = {&length, 1},
          .strides = {&kStride, 1},
          .element_size = element_size,
          .known_dense = true};
}

}  // namespace

void Walker::visit_images(const py::object& tensor) {
  if (!batchs_blobs_) {
    batchs_blobs_ = call(hooks().new_blobs);
  }
  const py::object target = hand_off_ ? py::none() : spec_->device;
  const py::object found = call(hooks().describe_images, tensor, batchs_blobs_, target);
  if (!py::isinstance<py::tuple>(found)) {  // It has been computed.
    const py::object key = walk_.tree.take_back();
    visit_node(found.ptr(), key.ptr());
    return;
  }
  const py::object description = found[py::int_(0)];
  const py::list blobs = found[py::int_(1)];
  if (hand_off_) {
    Node& node = walk_.tree[current_];
    node.kind = NodeKind::kImages;
    node.children = static_cast<uint32_t>(blobs.size());
    node.object = description;
  }
  for (const py::handle blob : blobs) {
    int64_t length = 0;
    const ArrayView view = view_of_blob(
        walk_.sources.arrays.emplace_back(py::reinterpret_borrow<py::bytes>(blob)), length);
    if (hand_off_) {
      add_node(nullptr).kind = NodeKind::kTensor;
      walk_.leaves.add(view, spec_->options.pack, true).carried = true;
    } else {
      shaper_.add_blob(view);
    }
  }
  if (!hand_off_) {
    add_rendered(description);
  }
}

void Walker::images_from_block(const Cursor& cursor, uint32_t blobs,
                               const py::object& description) {
  for (uint32_t blob = 0; blob < blobs; ++blob) {
    if (!is_array(static_cast<NodeKind>(cursor.next().kind))) {
      throw std::runtime_error("a worker's packed batch is damaged: an image lacks a part");
    }
    shaper_.add_blob(cursor.next_array());
  }
  add_rendered(description);
}

void Walker::add_rendered(const py::object& description) {
  const c10::ScalarType dtype = dtype_of(description.attr("dtype").ptr());
  if (dtype_for(dtype) != dtype) {
    shaper_.cast_late(dtype_for(dtype));
  }
  shaper_.add_rendered(description, dtype);
}

}  // namespace mtc
