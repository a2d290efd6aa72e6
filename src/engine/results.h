#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>
#include <vector>

#include "engine/request.h"
#include "plan/layout.h"

namespace mtc {

// Note [Which pool]
// PyTorch's allocator keeps one pool for each stream. A block from the pool of the lane that fills
// it can be written at once, but the consumer's stream must then be recorded on it, which costs an
// event when it is freed; and once freed it serves our lane alone. A block from the caller's pool
// has neither cost, but kernels that used it before may still be queued. So it is taken only where
// those costs matter, and kept only if the caller's stream is idle after the allocation.

// The memory that a transfer fills, and the tensors over it. Once Python has seen a tensor,
// dropping it may take the GIL, so the engine's threads never destroy one of these.
class Results {
 public:
  Results() = default;
  Results(const Request& request, const Layout& layout);

  std::byte* buffer(size_t index) const { return bytes_of(buffers_[index]); }

  // Whether packed leaves get allocations of their own, to be filled from their buffers.
  bool scatters() const { return !scattered_.empty(); }
  std::byte* scattered(size_t leaf) const { return bytes_of(scattered_[leaf]); }
  // The buffers that only carry bytes to the GPU. They belong to the free lane's pool.
  std::vector<c10::Storage> take_carriers(const Layout& layout);

  // Threads may make disjoint ranges at once.
  void make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end);
  at::TensorBase take_tensor(size_t leaf) { return std::move(tensors_[leaf]); }

  // Declares that the consumer's stream will use the tensors.
  void use_on(const DeviceStream& consumer) const;

 private:
  void allocate(const Request& request, const Layout& layout);
  c10::Storage allocate_for(const Request& request, const Leaf& leaf, int64_t bytes) const;

  std::optional<c10::Stream> callers_pool_;
  RecycledVector<c10::Storage> buffers_;
  RecycledVector<c10::Storage> scattered_;
  RecycledVector<at::TensorBase> tensors_;
};

// The GPU that holds a leaf of Origin::kDevice.
Device& home_of(const Request& request, const Leaf& leaf);

}  // namespace mtc
