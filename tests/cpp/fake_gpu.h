#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "device/device.h"

namespace mtc::test {

// Runs its work in order on a real thread, after random delays.
class FakeStream {
 public:
  FakeStream();
  ~FakeStream();
  FakeStream(const FakeStream&) = delete;
  FakeStream& operator=(const FakeStream&) = delete;

  void enqueue(std::function<void()> work);
  bool idle();
  void drain();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::thread thread_;
};

// A device that is no host, though its tensors are CPU tensors. New memory is poisoned, and memory
// is really freed, so a sanitizer sees any copy that runs too late.
class FakeGpu final : public Device {
 public:
  // Holds a stream until it is destroyed.
  using Stall = std::unique_ptr<std::promise<void>, void (*)(std::promise<void>*)>;

  FakeGpu() = default;
  ~FakeGpu() override { drain_all(); }
  FakeGpu(const FakeGpu&) = delete;
  FakeGpu& operator=(const FakeGpu&) = delete;

  Stall stall(c10::Stream stream);
  // Holds the stream of the n-th copy, counting from 0, just before it.
  Stall stall_at_copy(int64_t n);
  void enqueue(c10::Stream stream, std::function<void()> work);
  void drain_all();

  // From now on, allocations follow one another in these blocks, which are adjacent too.
  void allocate_from_blocks(int64_t count, int64_t block_bytes);

  // The n-th call from now that can fail does, counting from 0.
  void fail_call(int64_t n) { calls_until_failure_ = n; }
  bool has_failed() const { return calls_until_failure_ < 0; }
  int64_t calls_until_failure() const { return calls_until_failure_; }
  int64_t live_allocations() const { return live_allocations_; }
  int64_t copies() const { return copies_; }
  size_t pinned_ranges();

  c10::Device id() const override { return {c10::kPrivateUse1, 0}; }
  bool is_host() const override { return false; }
  c10::Stream stream(Lane lane) override { return stream_number(lane == Lane::kFree ? 1 : 2); }
  c10::Stream current_stream() override { return stream_number(0); }
  bool kernels_read_staging() const override { return true; }
  bool is_capturing(c10::Stream /*stream*/) override { return false; }
  bool is_idle(c10::Stream stream) override;
  EventPtr record(c10::Stream stream) override;
  void wait(c10::Stream stream, Event& event) override;
  void drain(c10::Stream stream) noexcept override;
  c10::Storage allocate(int64_t bytes, c10::Stream stream) override;
  void use_on(const c10::Storage& /*storage*/, c10::Stream /*stream*/) override {}
  void copy(std::byte* into, const std::byte* from, int64_t bytes, c10::Stream stream) override;
  int64_t copy_reach(const std::byte* into) override;
  void place(const Placements& placements, c10::Stream stream) override;
  void render(const images::Launch& launch, c10::Stream stream) override;
  void copy_ranges(std::span<const Range> ranges, c10::Stream stream) override;
  c10::DataPtr allocate_staging(int64_t bytes) override;
  c10::Storage allocate_pinned_result(int64_t bytes) override;
  bool is_pinned(const std::byte* data) override;
  void pin(std::byte* data, int64_t bytes) override;
  void unpin(std::byte* data) noexcept override;

  void maybe_fail();

 private:
  c10::Stream stream_number(int64_t number) const {
    return c10::Stream(c10::Stream::UNSAFE, id(), number);
  }
  c10::Storage poisoned_storage(int64_t bytes, FakeStream* pool);

  std::atomic<int64_t> calls_until_failure_ = std::numeric_limits<int64_t>::max();
  std::atomic<int64_t> live_allocations_ = 0;
  std::atomic<int64_t> copies_ = 0;
  std::atomic<int64_t> held_copy_ = -1;
  std::shared_future<void> copy_released_;
  std::vector<std::byte> blocks_;
  int64_t block_bytes_ = 0;
  int64_t blocks_used_ = 0;
  std::mutex mutex_;
  std::map<const std::byte*, int64_t> pinned_;
  std::array<FakeStream, 3> streams_;
};

}  // namespace mtc::test
