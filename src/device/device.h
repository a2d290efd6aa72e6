#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "device/placement.h"
#include "device/range.h"
#include "images/launch.h"

namespace mtc {

// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  // Never blocks. Throws if the device has failed.
  virtual bool done() = 0;
};

// The time that a stream spent between two points of its work.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  virtual void stop() = 0;
  // Never blocks. Nothing until the stream has passed the second point.
  virtual std::optional<double> seconds() = 0;
};

using StopwatchPtr = std::unique_ptr<Stopwatch>;
using EventPtr = std::shared_ptr<Event>;

// Our own streams. Keeping them apart lets uploads pass copies that wait for compute.
enum class Lane : uint8_t {
  kFree,     // never waits for another stream
  kOrdered,  // waits for the work that produces its sources
};

// All that the engine knows of hardware. Any thread may call any method. Devices are never
// destroyed.
class Device {
 public:
  virtual ~Device() = default;

  // The device of the tensors that live here.
  virtual c10::Device id() const = 0;
  // Whether the CPU writes this memory itself, with no staging.
  virtual bool is_host() const = 0;

  // While this lives, the calling thread's calls to this device skip their set-up.
  class Visit {
   public:
    virtual ~Visit() = default;
  };
  virtual std::unique_ptr<Visit> visit() { return nullptr; }

  virtual c10::Stream stream(Lane lane) = 0;
  virtual c10::Stream current_stream() = 0;
  virtual bool is_capturing(c10::Stream stream) = 0;
  // Whether all work queued so far has finished.
  virtual bool is_idle(c10::Stream stream) = 0;
  virtual EventPtr record(c10::Stream stream) = 0;
  virtual void wait(c10::Stream stream, Event& event) = 0;
  // Null where the device has none.
  virtual StopwatchPtr start_stopwatch(c10::Stream /*stream*/) { return nullptr; }
  // Blocks until the stream is idle: the last resort when an event cannot be had.
  virtual void drain(c10::Stream stream) noexcept = 0;

  // Memory that `stream` may use at once. On a GPU, its owner may write to the end of its last
  // granule, which is past the storage's size.
  virtual c10::Storage allocate(int64_t bytes, c10::Stream stream) = 0;
  // Once freed, the storage is not reused before `stream` has done what is queued by then.
  virtual void use_on(const c10::Storage& storage, c10::Stream stream) = 0;

  // Whether use_on() can be relied on just now. See Note [Moving outputs].
  virtual bool tracks_use() { return true; }

  virtual void copy(std::byte* into, const std::byte* from, int64_t bytes, c10::Stream stream) = 0;
  // The most that one copy may write from this address of the device on, across storages.
  virtual int64_t copy_reach(const std::byte* /*into*/) { return 0; }
  // Both ends of every range are device memory or pinned.
  virtual void copy_ranges(std::span<const Range> ranges, c10::Stream stream) = 0;
  virtual void place(const Placements& placements, c10::Stream stream) = 0;
  virtual void render(const images::Launch& launch, c10::Stream stream) = 0;

  virtual c10::DataPtr allocate_staging(int64_t bytes) = 0;
  // Whether copy_ranges() can read such memory.
  virtual bool kernels_read_staging() const { return false; }
  virtual c10::Storage allocate_pinned_result(int64_t bytes) = 0;
  virtual bool is_pinned(const std::byte* data) = 0;
  virtual void pin(std::byte* data, int64_t bytes) = 0;
  virtual void unpin(std::byte* data) noexcept = 0;
};

// A device with the stream that its caller works on.
struct DeviceStream {
  Device* device;
  c10::Stream stream;
};

inline DeviceStream current_stream_of(Device& device) {
  return {.device = &device, .stream = device.current_stream()};
}

// Resizable, as the storage of a tensor from `.to()` is.
inline c10::Storage new_storage(int64_t bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), c10::SymInt(bytes), allocator, true};
}

inline std::byte* bytes_of(const c10::Storage& storage) {
  return static_cast<std::byte*>(storage.data_ptr().get());
}

}  // namespace mtc
