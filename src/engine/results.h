#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <vector>

#include "engine/request.h"
#include "plan/layout.h"

namespace mtc {

// The memory that a transfer fills, and the tensors over it. Once Python has seen a tensor,
// dropping it may take the GIL, so the engine's threads never destroy one of these.
class Results {
 public:
  Results() = default;
  Results(const Request& request, const Layout& layout);

  std::byte* buffer(size_t index) const { return bytes_of(buffers_[index]); }
  // Whether it is the memory of an early upload, and so needs no copy.
  bool is_filled(size_t index) const { return !filled_.empty() && filled_[index]; }
  // Where a leaf ends up.
  std::byte* output(const Request& request, const Layout& layout, size_t leaf) const;

  // Whether packed leaves get allocations of their own, to be filled from their buffers.
  bool scatters() const { return !scattered_.empty(); }
  bool scatters(const Leaf& leaf) const { return scatters() && leaf.packed && !leaf.carried; }
  c10::Storage take_buffer(size_t index) { return std::move(buffers_[index]); }
  // The buffers that only carry such leaves to the GPU. They belong to the free lane's pool.
  std::vector<c10::Storage> take_carriers(const Request& request, const Layout& layout);

  // Threads may make disjoint ranges at once.
  void make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end);
  at::TensorBase take_tensor(size_t leaf) { return std::move(tensors_[leaf]); }

  // Declares that the consumer's stream will use the tensors. They are `moving` where the device
  // does not track that. See Note [Moving outputs].
  void hand_to(const DeviceStream& consumer, bool moving);

 private:
  void use_on(const DeviceStream& consumer) const;
  void allocate(const Request& request, const Layout& layout);
  c10::Storage take_early(const Request& request, const Layout& layout, size_t buffer);
  template <typename Visit>
  void for_each_storage(Visit visit) const;
  const OutputMemory& memory() const { return given_ ? *given_ : fresh_; }

  std::shared_ptr<const OutputMemory> given_;
  FreshMemory fresh_;
  EventPtr moved_;
  std::vector<c10::Storage> buffers_;
  std::vector<bool> filled_;
  std::vector<c10::Storage> scattered_;
  std::vector<at::TensorBase> tensors_;
};

}  // namespace mtc
