#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>
#include <span>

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
  struct Cell;
  class Slab;
  class Impl;
  struct Keys {
    c10::DispatchKeySet wanted;
    c10::DispatchKeySet inference;
  };

  Keys keys_;
  size_t slab_cells_;
  std::span<Cell> unused_;
};

}  // namespace mtc
