#include "plan/leaf.h"

#include <ATen/ExpandUtils.h>

#include <bit>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "plan/limits.h"
#include "plan/strides.h"

namespace mtc {
namespace {

// What `.to()` gives for a source with these strides.
Dims preserved_strides(c10::IntArrayRef sizes, const Dims& source, bool empty) {
  if (empty || is_dense(sizes, source)) {
    return source;
  }
  const std::vector<int64_t> dense = at::infer_dense_strides(sizes, source);
  return {dense.begin(), dense.end()};
}

void require_at_most_the_limit(size_t leaves) {
  if (leaves > kMaxLeaves) {
    throw std::length_error("the batch holds more than the limit of 1,048,576 arrays");
  }
}

void set_dtype(Leaf& leaf, c10::ScalarType dtype) {
  const auto size = static_cast<int64_t>(c10::elementSize(dtype));
  leaf.bytes = byte_count({leaf.bytes / leaf.element_size}, size);
  leaf.element_size = static_cast<uint8_t>(size);
  leaf.dtype = dtype;
}

}  // namespace

void Leaf::cast_to(c10::ScalarType into) {
  if (into != dtype) {
    set_dtype(*this, into);
    source_is_flat = std::exchange(flat, bytes == 0);
  }
}

Leaf Leaf::source() const {
  Leaf plain = *this;
  set_dtype(plain, source_dtype);
  plain.flat = source_is_flat;
  return plain;
}

void LeafList::reserve(size_t leaves) {
  leaves_.reserve(leaves);
  dims_.reserve(leaves * 8);
}

void LeafList::append(const LeafList& others) {
  require_at_most_the_limit(size() + others.size());
  dims_.resize(dims_used_);
  dims_.insert(dims_.end(), others.dims_.begin(), others.dims_.end());
  for (const Leaf& leaf : others) {
    leaves_.emplace_back(leaf).dims_at += static_cast<uint32_t>(dims_used_);
  }
  dims_used_ += others.dims_used_;
}

Leaf& LeafList::add(const ArrayView& array, bool packed, bool row_major) {
  require_at_most_the_limit(size() + 1);
  const int64_t bytes = byte_count(array.sizes, array.element_size);
  // Written in place: copying a struct that was just stored field by field stalls the CPU.
  Leaf& leaf = leaves_.emplace_back();
  leaf.data = array.data;
  leaf.rows = array.rows;
  leaf.file_offset = array.file_offset;
  leaf.bytes = bytes;
  leaf.dims_at = static_cast<uint32_t>(dims_used_);
  leaf.rank = static_cast<uint8_t>(array.sizes.size());
  leaf.element_size = static_cast<uint8_t>(array.element_size);
  leaf.dtype = array.dtype;
  leaf.source_dtype = array.dtype;
  leaf.origin = array.origin;
  leaf.device = array.device;
  leaf.byte_swapped = array.byte_swapped;
  leaf.packed = packed;
  leaf.flat = true;
  if (const size_t needed = dims_used_ + (3 * array.sizes.size()); needed > dims_.size()) {
    dims_.resize(2 * needed);
  }
  append_dims(array.sizes);
  if (row_major ? array.known_row_major : array.known_dense) {
    append_dims(array.strides);
  } else {
    leaf.flat = append_strides(array, leaf, row_major);
  }
  return leaf;
}

void LeafList::append_dims(c10::IntArrayRef values) {
  size_t at = dims_used_;
  for (const int64_t value : values) {
    dims_[at++] = value;
  }
  dims_used_ = at;
}

// Returns whether the leaf is flat.
bool LeafList::append_strides(const ArrayView& array, const Leaf& leaf, bool row_major) {
  const int shift = std::countr_zero(leaf.element_size);
  const int64_t unit = array.strides_in_bytes ? 1 : leaf.element_size;
  Dims source_bytes(leaf.rank);
  Dims source_elements(leaf.rank);
  bool whole_elements = true;
  for (size_t dim = 0; dim < leaf.rank; ++dim) {
    // A stride that overflows belongs to a dimension that is never stepped along.
    __builtin_mul_overflow(array.strides[dim], unit, &source_bytes[dim]);
    source_elements[dim] = std::abs(source_bytes[dim] >> shift);
    whole_elements &= (source_bytes[dim] & (leaf.element_size - 1)) == 0;
  }
  const Dims output = row_major || !whole_elements
                          ? row_major_strides(array.sizes)
                          : preserved_strides(array.sizes, source_elements, leaf.bytes == 0);
  append_dims(output);
  if (leaf.bytes == 0) {
    return true;
  }
  bool flat = !array.byte_swapped && array.rows == nullptr;
  for (size_t dim = 0; dim < leaf.rank; ++dim) {
    flat &= array.sizes[dim] == 1 || source_bytes[dim] == output[dim] * leaf.element_size;
  }
  if (!flat) {
    append_dims(source_bytes);
  }
  return flat;
}

}  // namespace mtc
