#include "engine/tensor_maker.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "plan/limits.h"
#include "plan/recycled.h"

namespace mtc {
namespace {

// The keys that PyTorch gives a new tensor in that mode.
c10::DispatchKeySet dispatch_keys(c10::Device device, bool inference_mode) {
  const c10::InferenceMode mode(inference_mode);
  const c10::DispatchKeySet backend(device.is_cuda() ? c10::DispatchKey::CUDA
                                                     : c10::DispatchKey::CPU);
  return c10::TensorImpl(backend, caffe2::TypeMeta::Make<float>(), device).key_set();
}

}  // namespace

// One allocation: this header, then cells that each hold a pointer back to it and a TensorImpl.
// It is freed with the last of them.
class TensorMaker::Slab {
 public:
  // A tensor that is kept keeps its slab, so slabs stay small.
  static constexpr size_t max_cells() { return ((8 * kKiB) - sizeof(Slab)) / kCellBytes; }

  static Slab* create(size_t cells) { return new (take_recycled(bytes_for(cells))) Slab(cells); }

  static Slab* around(void* object) { return *(static_cast<Slab**>(object) - 1); }

  void* cell(size_t index) {
    auto* start = reinterpret_cast<std::byte*>(this + 1) + (index * kCellBytes);
    return static_cast<void*>(new (start) Slab*(this) + 1);
  }

  void release(size_t cells) {
    if (cells > 0 && held_.fetch_sub(cells) == cells) {
      recycle(this, bytes_for(cells_));
    }
  }

 private:
  static_assert(alignof(c10::TensorImpl) == alignof(Slab*));
  static constexpr size_t kCellBytes = sizeof(Slab*) + sizeof(c10::TensorImpl);

  static size_t bytes_for(size_t cells) { return sizeof(Slab) + (cells * kCellBytes); }

  explicit Slab(size_t cells) : cells_(cells), held_(cells) {}

  size_t cells_;
  std::atomic<size_t> held_;
};

class TensorMaker::Impl final : public c10::TensorImpl {
 public:
  // The constructor tagged VIEW differs from the usual one only in taking the keys as they are.
  Impl(c10::Storage storage, c10::DispatchKeySet keys, caffe2::TypeMeta dtype)
      : TensorImpl(VIEW, std::move(storage), keys, dtype) {}

  static void* operator new(size_t) = delete;
  static void operator delete(void* object) { Slab::around(object)->release(1); }
};

TensorMaker::TensorMaker(c10::Device device, bool inference_mode, size_t expected)
    : keys_(dispatch_keys(device, inference_mode)), expected_(expected) {}

TensorMaker::~TensorMaker() {
  if (used_ < capacity_) {
    slab_->release(capacity_ - used_);
  }
}

at::TensorBase TensorMaker::make(const c10::Storage& storage, c10::ScalarType dtype,
                                 c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  static_assert(sizeof(Impl) == sizeof(c10::TensorImpl));
  if (used_ == capacity_) {
    const size_t cells = std::clamp<size_t>(expected_, 1, Slab::max_cells());
    slab_ = Slab::create(cells);
    expected_ -= std::min(expected_, cells);
    capacity_ = cells;
    used_ = 0;
  }
  c10::TensorImpl* impl =
      ::new (slab_->cell(used_)) Impl(storage, keys_, caffe2::TypeMeta::fromScalarType(dtype));
  ++used_;
  at::TensorBase tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::unsafe_steal_from_new(impl));
  impl->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace mtc
