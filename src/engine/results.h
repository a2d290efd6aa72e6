#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <vector>

#include "engine/late_scatter.h"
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
  std::byte* output(const Layout& layout, size_t leaf) const;

  // Whether the leaf travels in a carrier, which is a packed buffer that is no output itself.
  bool is_scattered(size_t leaf) const { return !scattered_.empty() && scattered_[leaf]; }
  // Whether the lane has to copy such leaves to their outputs.
  bool scatters_on_lane() const { return !scatters_late_ && !carriers_.empty(); }
  const c10::Storage& storage(size_t buffer) const { return buffers_[buffer]; }
  c10::Storage take_buffer(size_t index) { return std::move(buffers_[index]); }
  // The carriers belong to the free lane's pool.
  std::vector<c10::Storage> take_carriers();

  // Threads may make disjoint ranges at once.
  void make_tensors(const Request& request, const Layout& layout, size_t begin, size_t end);
  at::TensorBase take_tensor(size_t leaf) { return std::move(tensors_[leaf]); }

  // Declares that the consumer's stream will use the tensors. They are `moving` where the device
  // does not track that. See Note [Moving outputs].
  void hand_to(const DeviceStream& consumer, bool moving);
  // The carriers that hand_to() has had the consumer's stream read, or null.
  std::unique_ptr<HeldCarriers> take_held_carriers() { return std::move(held_); }

 private:
  void finish_scatter(const DeviceStream& consumer);
  void use_on(const DeviceStream& consumer) const;
  void allocate(const Request& request, const Layout& layout);
  c10::Storage take_early(const Request& request, const Layout& layout, size_t buffer);
  std::vector<c10::DataPtr> take_reserved(const Request& request);
  bool is_reserved(size_t leaf) const { return !reserved_.empty() && reserved_[leaf]; }
  template <typename Visit>
  void for_each_storage(bool with_reserved, Visit visit) const;
  const OutputMemory& memory() const { return given_ ? *given_ : fresh_; }

  std::shared_ptr<const OutputMemory> given_;
  std::shared_ptr<BlockReserve> reserve_;
  bool scatters_late_ = false;
  FreshMemory fresh_;
  EventPtr moved_;
  std::vector<c10::Storage> buffers_;
  std::vector<bool> filled_;
  // The indices of the buffers that are carriers.
  std::vector<size_t> carriers_;
  // By leaf: the outputs of those that travel in carriers, and whether the reserve gave the block.
  std::vector<c10::Storage> scattered_;
  std::vector<bool> reserved_;
  std::unique_ptr<HeldCarriers> held_;
  std::vector<at::TensorBase> tensors_;
};

}  // namespace mtc
