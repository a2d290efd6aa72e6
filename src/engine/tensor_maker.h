#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>

namespace mtc {

// Makes tensors without the dispatcher, which would cost twenty times as much and make views of one
// buffer share a version counter. Their TensorImpls come from the heap a few dozen at a time.
class TensorMaker {
 public:
  TensorMaker(c10::Device device, bool inference_mode, size_t expected);
  ~TensorMaker();
  TensorMaker(const TensorMaker&) = delete;
  TensorMaker& operator=(const TensorMaker&) = delete;

  at::TensorBase make(const c10::Storage& storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                      c10::IntArrayRef strides, int64_t offset);

 private:
  class Slab;
  class Impl;

  c10::DispatchKeySet keys_;
  size_t expected_;
  Slab* slab_ = nullptr;
  size_t used_ = 0;
  size_t capacity_ = 0;
};

}  // namespace mtc
