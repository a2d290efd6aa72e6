#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "device/device.h"

namespace mtc {

struct Request;

// Where a transfer's outputs come from.
class OutputMemory {
 public:
  virtual ~OutputMemory() = default;

  // Memory that our lanes may write at once, for the buffer that begins with this leaf. With
  // independent outputs, that buffer holds no other leaf.
  virtual c10::Storage take(const Request& request, size_t leaf, int64_t bytes) const = 0;
  // Whether a copy may write on to the end of a storage's last granule. See Note [Joined copies].
  virtual bool owns_padding() const = 0;
  // Declares that the consumer's stream will use a storage from take().
  virtual void use_on(const c10::Storage& storage, const DeviceStream& consumer) const = 0;
};

// Note [Which pool]
// PyTorch's allocator keeps one pool for each stream. A block from the pool of the lane that fills
// it can be written at once, but the consumer's stream must then be recorded on it, which costs an
// event when it is freed; and once freed it serves our lane alone. A block from the caller's pool
// has neither cost, but kernels that used it before may still be queued. So it is taken only where
// those costs matter, and kept only if the caller's stream is idle after the allocation.

// New memory from PyTorch's allocators: from the pool of the given stream, or else from the lanes'.
class FreshMemory final : public OutputMemory {
 public:
  FreshMemory() = default;
  explicit FreshMemory(c10::Stream pool) : pool_(pool) {}

  c10::Storage take(const Request& request, size_t leaf, int64_t bytes) const override;
  bool owns_padding() const override { return true; }
  void use_on(const c10::Storage& storage, const DeviceStream& consumer) const override;
  std::optional<c10::Stream> pool() const { return pool_; }

 private:
  std::optional<c10::Stream> pool_;
};

// An address for each leaf, none of which is packed. The caller keeps that memory alive, and away
// from all other work, until the transfer is done.
class CallersMemory final : public OutputMemory {
 public:
  explicit CallersMemory(std::vector<std::byte*> addresses) : addresses_(std::move(addresses)) {}

  c10::Storage take(const Request& request, size_t leaf, int64_t bytes) const override;
  bool owns_padding() const override { return false; }
  void use_on(const c10::Storage& /*storage*/, const DeviceStream& /*consumer*/) const override {}

 private:
  std::vector<std::byte*> addresses_;
};

}  // namespace mtc
