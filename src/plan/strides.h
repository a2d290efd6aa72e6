#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace mtc {

using Dims = c10::SmallVector<int64_t, 5>;

// The bytes of an array of this shape. Throws std::length_error past kMaxLeafBytes.
int64_t byte_count(c10::IntArrayRef sizes, int64_t element_size);

Dims row_major_strides(c10::IntArrayRef sizes);

// The dimensions of more than one element, from the smallest stride to the largest.
Dims dims_by_stride(c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Whether the elements of a non-empty array fill one range, each place once.
bool is_dense(c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace mtc
