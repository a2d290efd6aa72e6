#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>

#include "engine/slabs.h"

namespace mtc {

// Makes tensors without the dispatcher, which would cost twenty times as much and make views of one
// buffer share a version counter.
class TensorMaker {
 public:
  TensorMaker(c10::Device device, bool inference_mode, size_t expected);

  at::TensorBase make(const c10::Storage& storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                      c10::IntArrayRef strides, int64_t offset);

 private:
  // A version counter outlives its tensor, because allocating one for each output is the slowest
  // part of making it once the heap is fragmented. It is disabled, or at zero and not shared.
  using Room = Slabs<c10::TensorImpl, c10::VariableVersion>;
  class Impl;
  struct Keys {
    c10::DispatchKeySet wanted;
    c10::DispatchKeySet inference;
  };

  Keys keys_;
  Room room_;
};

}  // namespace mtc
