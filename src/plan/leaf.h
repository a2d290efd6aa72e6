#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mtc {

// Where a leaf's bytes are, which decides who may read them and when.
enum class Origin : uint8_t {
  kHost,     // host memory that holds its final values
  kPinned,   // the same, known to be page-locked
  kFilling,  // page-locked host memory that queued GPU work may still write
  kBlock,    // one block that the target can read, with all such leaves and zeros between them
  kDevice,   // a GPU's memory
  kFile,     // the request's file
  kMade,     // nowhere: work on the device makes them
};

// An array as its owner describes it.
struct ArrayView {
  const std::byte* data = nullptr;
  int64_t file_offset = 0;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  int64_t element_size = 1;
  // If set, the array is these rows of `data`, and its output must be row-major.
  const int64_t* rows = nullptr;
  // NumPy's count bytes, and a tensor's count elements.
  bool strides_in_bytes = false;
  Origin origin = Origin::kHost;
  c10::DeviceIndex device = -1;
  bool byte_swapped = false;
  // What the owner already knows of strides that count elements. Either saves working it out.
  bool known_dense = false;
  bool known_row_major = false;
};

struct Leaf {
  const std::byte* data;
  const int64_t* rows;
  int64_t file_offset;
  int64_t bytes;
  uint32_t dims_at;
  uint8_t rank;
  uint8_t element_size;
  c10::ScalarType dtype;
  Origin origin;
  c10::DeviceIndex device;
  bool byte_swapped;
  // The output is the `bytes` bytes at `data`, in that order, so any copy engine can make it.
  bool flat;
  bool packed;
  // It gets no tensor. See Note [Made and carried leaves].
  bool carried;
  // Before any cast.
  c10::ScalarType source_dtype;
  bool source_is_flat;

  // Has staging cast it, which can_cast() must allow.
  void cast_to(c10::ScalarType into);
  // The same leaf without its cast.
  Leaf source() const;
};

// The arrays of one transfer, with the shapes of their outputs.
class LeafList {
 public:
  // The output gets the strides that `.to()` gives, or row-major ones. Throws past the limits.
  // The reference lasts until the next call.
  Leaf& add(const ArrayView& array, bool packed, bool row_major);
  void append(const LeafList& others);
  void reserve(size_t leaves);

  size_t size() const { return leaves_.size(); }
  Leaf& operator[](size_t index) { return leaves_[index]; }
  const Leaf& operator[](size_t index) const { return leaves_[index]; }
  auto begin() { return leaves_.begin(); }
  auto end() { return leaves_.end(); }
  auto begin() const { return leaves_.begin(); }
  auto end() const { return leaves_.end(); }

  c10::IntArrayRef sizes(const Leaf& leaf) const { return row(leaf, 0); }
  c10::IntArrayRef output_strides(const Leaf& leaf) const { return row(leaf, 1); }
  // Kept only for a leaf whose source is not flat.
  c10::IntArrayRef source_byte_strides(const Leaf& leaf) const { return row(leaf, 2); }

 private:
  c10::IntArrayRef row(const Leaf& leaf, size_t which) const {
    return {dims_.data() + leaf.dims_at + (which * leaf.rank), leaf.rank};
  }
  void append_dims(c10::IntArrayRef values);
  [[gnu::noinline]] bool append_strides(const ArrayView& array, const Leaf& leaf, bool row_major);

  std::vector<Leaf> leaves_;
  std::vector<int64_t> dims_;
  size_t dims_used_ = 0;
};

}  // namespace mtc
