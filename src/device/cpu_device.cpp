#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "device/backends.h"

namespace mtc {
namespace {

class PastEvent final : public Event {
 public:
  bool done() override { return true; }
};

// Work is done by the time a call returns, so there is nothing to order.
class CpuDevice final : public Device {
 public:
  c10::Device id() const override { return c10::kCPU; }
  bool is_host() const override { return true; }

  c10::Stream stream(Lane /*lane*/) override { return current_stream(); }
  c10::Stream current_stream() override { return c10::Stream(c10::Stream::DEFAULT, id()); }
  bool is_capturing(c10::Stream /*stream*/) override { return false; }
  bool is_idle(c10::Stream /*stream*/) override { return true; }
  EventPtr record(c10::Stream /*stream*/) override { return std::make_shared<PastEvent>(); }
  void wait(c10::Stream /*stream*/, Event& /*event*/) override {}
  void drain(c10::Stream /*stream*/) noexcept override {}

  c10::Storage allocate(int64_t bytes, c10::Stream /*stream*/) override {
    return new_storage(bytes, c10::GetCPUAllocator());
  }
  void use_on(const c10::Storage& /*storage*/, c10::Stream /*stream*/) override {}

  void copy(std::byte* into, const std::byte* from, int64_t bytes,
            c10::Stream /*stream*/) override {
    std::memcpy(into, from, bytes);
  }
  void copy_ranges(std::span<const Range> ranges, c10::Stream stream) override {
    for (const Range& range : ranges) {
      copy(range.into, range.from, range.bytes, stream);
      std::memset(range.into + range.bytes, 0, range.zeros);
    }
  }
  void place(const Placements& placements, c10::Stream /*stream*/) override {
    place_on_host(placements);
  }

  void render(const images::Launch& launch, c10::Stream /*stream*/) override {
    images::run_on_host(launch);
  }

  c10::DataPtr allocate_staging(int64_t bytes) override {
    return c10::GetCPUAllocator()->allocate(bytes);
  }
  c10::Storage allocate_pinned_result(int64_t bytes) override {
    return allocate(bytes, current_stream());
  }
  bool is_pinned(const std::byte* /*data*/) override { return false; }
  void pin(std::byte* /*data*/, int64_t /*bytes*/) override {}
  void unpin(std::byte* /*data*/) noexcept override {}
};

}  // namespace

Device& cpu_device() {
  static auto* const device = new CpuDevice;
  return *device;
}

}  // namespace mtc
