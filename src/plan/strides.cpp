#include "plan/strides.h"

#include <algorithm>
#include <stdexcept>

#include "plan/limits.h"

namespace mtc {

int64_t byte_count(c10::IntArrayRef sizes, int64_t element_size) {
  int64_t bytes = element_size;
  bool overflow = false;
  for (const int64_t size : sizes) {
    if (size == 0) {
      return 0;
    }
    overflow |= __builtin_mul_overflow(bytes, size, &bytes) || size < 0;
  }
  if (overflow || bytes > kMaxLeafBytes) {
    throw std::length_error("the array is larger than the limit of 1 TiB");
  }
  return bytes;
}

Dims row_major_strides(c10::IntArrayRef sizes) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(sizes[dim], 1), &stride)) {
      stride = 1;  // Only an empty array gets here, and its strides are never followed.
    }
  }
  return strides;
}

Dims dims_by_stride(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  Dims order;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] > 1) {
      order.push_back(static_cast<int64_t>(dim));
    }
  }
  std::ranges::sort(order, {}, [&](int64_t dim) { return strides[dim]; });
  return order;
}

bool is_dense(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t expected = 1;
  for (const int64_t dim : dims_by_stride(sizes, strides)) {
    if (strides[dim] != expected) {
      return false;
    }
    expected *= sizes[dim];
  }
  return true;
}

}  // namespace mtc
