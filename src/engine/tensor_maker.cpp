#include "engine/tensor_maker.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <new>
#include <span>

#include "engine/spares.h"
#include "plan/limits.h"

namespace mtc {
namespace {

constexpr size_t kCellsAhead = 4;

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

// Room for one TensorImpl. A version counter outlives its tensor here, because allocating one for
// each output is the slowest part of making it once the heap is fragmented.
struct TensorMaker::Cell {
  alignas(c10::TensorImpl) std::array<std::byte, sizeof(c10::TensorImpl)> tensor;
  Slab* slab;
  // Disabled, or at zero and shared with no tensor.
  c10::VariableVersion spare_counter;

  explicit Cell(Slab* owner) : slab(owner) {}
  static Cell& around(void* tensor) { return *static_cast<Cell*>(tensor); }

  // Counting a storage's references waits for all earlier stores, so these should not miss.
  [[gnu::always_inline]] void prefetch() const {
    for (size_t offset = 0; offset < sizeof(Cell); offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(this) + offset, 1);
    }
  }
};

// One allocation: this header, then cells. It is given up with the last of their tensors.
class TensorMaker::Slab {
 public:
  // A tensor that is kept keeps its slab, so slabs stay small.
  static constexpr size_t max_cells() { return ((8 * kKiB) - sizeof(Slab)) / sizeof(Cell); }

  static Slab* take(size_t cells) {
    auto* slab = static_cast<Slab*>(cells == max_cells() ? take_spare(spares) : nullptr);
    if (slab == nullptr) {
      return new (::operator new(bytes_for(cells))) Slab(cells);
    }
    for (const Cell& cell : slab->cells().first(kCellsAhead)) {
      cell.prefetch();
    }
    slab->held_.store(cells, std::memory_order_relaxed);
    return slab;
  }

  std::span<Cell> cells() { return {reinterpret_cast<Cell*>(this + 1), cells_}; }

  void release(size_t count) {
    if (held_.fetch_sub(count) != count || (cells_ == max_cells() && keep_spare(spares, this))) {
      return;
    }
    std::ranges::destroy(cells());
    ::operator delete(this);
  }

 private:
  static_assert(alignof(Cell) == alignof(size_t));
  static size_t bytes_for(size_t cells) { return sizeof(Slab) + (cells * sizeof(Cell)); }

  explicit Slab(size_t count) : cells_(count), held_(count) {
    for (Cell& cell : cells()) {
      std::construct_at(&cell, this);
    }
  }

  // Full-sized slabs, with their counters: 2.3 MiB in all.
  static inline std::array<Spare, 256> spares{};

  size_t cells_;
  std::atomic<size_t> held_;
};

class TensorMaker::Impl final : public c10::TensorImpl {
 public:
  // The constructor tagged VIEW differs from the usual one only in taking the keys as they are.
  // With an inference tensor's, it allocates no version counter.
  Impl(c10::Storage storage, const Keys& keys, caffe2::TypeMeta dtype)
      : TensorImpl(VIEW, std::move(storage), keys.inference, dtype) {
    if (keys.wanted != keys.inference) {
      c10::VariableVersion& spare = Cell::around(this).spare_counter;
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
      Cell::around(this).spare_counter = std::move(version_counter_);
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
  static void operator delete(void* object) { Cell::around(object).slab->release(1); }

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
      slab_cells_(std::clamp<size_t>(expected, 1, Slab::max_cells())) {}

TensorMaker::~TensorMaker() {
  if (!unused_.empty()) {
    unused_.front().slab->release(unused_.size());
  }
}

at::TensorBase TensorMaker::make(const c10::Storage& storage, c10::ScalarType dtype,
                                 c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  static_assert(sizeof(Impl) == sizeof(c10::TensorImpl));
  if (unused_.empty()) {
    unused_ = Slab::take(slab_cells_)->cells();
  }
  if (unused_.size() > kCellsAhead) {
    unused_[kCellsAhead].prefetch();
  }
  auto* impl = ::new (unused_.front().tensor.data())
      Impl(storage, keys_, caffe2::TypeMeta::fromScalarType(dtype));
  unused_ = unused_.subspan(1);
  at::TensorBase tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::unsafe_steal_from_new(impl));
  impl->set_shape(sizes, strides, offset);
  return tensor;
}

}  // namespace mtc
