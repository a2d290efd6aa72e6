#include "engine/tensor_maker.h"

#include <c10/core/InferenceMode.h>

#include <array>
#include <utility>

namespace mtc {
namespace {

// The keys that PyTorch gives a new tensor in that mode.
c10::DispatchKeySet ask_for_keys(c10::Device device, bool inference_mode) {
  const c10::InferenceMode mode(inference_mode);
  const c10::DispatchKeySet backend(device.is_cuda() ? c10::DispatchKey::CUDA
                                                     : c10::DispatchKey::CPU);
  return c10::TensorImpl(backend, caffe2::TypeMeta::Make<float>(), device).key_set();
}

// Asked once, at import: a static made on first use has a lock, which a fork could leave held.
const std::array<std::array<c10::DispatchKeySet, 2>, 2> kKeysByGpuAndInference{
    {{ask_for_keys(c10::kCPU, false), ask_for_keys(c10::kCPU, true)},
     {ask_for_keys({c10::kCUDA, 0}, false), ask_for_keys({c10::kCUDA, 0}, true)}}};

c10::DispatchKeySet keys_for(c10::Device device, bool inference_mode) {
  return kKeysByGpuAndInference[device.is_cuda() ? 1 : 0][inference_mode ? 1 : 0];
}

}  // namespace

class TensorMaker::Impl final : public c10::TensorImpl {
 public:
  // The constructor tagged VIEW differs from the usual one only in taking the keys as they are.
  // With an inference tensor's, it allocates no version counter.
  Impl(c10::Storage storage, const Keys& keys, caffe2::TypeMeta dtype)
      : TensorImpl(VIEW, std::move(storage), keys.inference, dtype) {
    if (keys.wanted != keys.inference) {
      c10::VariableVersion& spare = Room::kept_beside(this);
      version_counter_ = spare.enabled() ? std::move(spare) : c10::VariableVersion(0);
      key_set_ = keys.wanted;
    }
  }

  // A view, a detached tensor or a saved variable may still share the counter.
  ~Impl() override {
    if (version_counter_.enabled() && version_counter_.unique()) {
      if (version_counter_.current_version() != 0) {
        version_counter_.set_version(0);
      }
      Room::kept_beside(this) = std::move(version_counter_);
    }
#ifdef __SANITIZE_THREAD__
    // Left to ~TensorImpl, the release is in libc10's binary, where the sanitizer cannot see it
    // order the reads above before another thread frees the counter.
    version_counter_ = {};
#endif
  }

  void set_shape(c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
    if (set_row_major<1>(sizes, strides) || set_row_major<2>(sizes, strides) ||
        set_row_major<3>(sizes, strides)) {
      storage_offset_ = offset;
    } else {
      set_sizes_and_strides(sizes, strides, offset);
    }
  }

  static void* operator new(size_t) = delete;
  static void operator delete(void* object) { Room::release(object); }

 private:
  // A new TensorImpl's flags say row-major and not channels-last, which below rank 4 is all that
  // there is to say. Returns false for another rank or order, which leaves the shape to be set.
  template <size_t kRank>
  bool set_row_major(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    if (sizes.size() != kRank) {
      return false;
    }
    sizes_and_strides_.resize(kRank);
    bool row_major = true;
    numel_ = 1;
    for (size_t dim = kRank; dim-- > 0;) {
      sizes_and_strides_.size_at_unchecked(dim) = sizes[dim];
      sizes_and_strides_.stride_at_unchecked(dim) = strides[dim];
      row_major &= strides[dim] == numel_;
      row_major &= !__builtin_mul_overflow(numel_, sizes[dim], &numel_);
    }
    return row_major;
  }
};

TensorMaker::TensorMaker(c10::Device device, bool inference_mode, size_t expected)
    : keys_{.wanted = keys_for(device, inference_mode), .inference = keys_for(device, true)},
      room_(expected) {}

at::TensorBase TensorMaker::make(const c10::Storage& storage, c10::ScalarType dtype,
                                 c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  auto* impl = room_.make<Impl>(storage, keys_, caffe2::TypeMeta::fromScalarType(dtype));
  at::TensorBase tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::unsafe_steal_from_new(impl));
  impl->set_shape(sizes, strides, offset);
  return tensor;
}

}  // namespace mtc
