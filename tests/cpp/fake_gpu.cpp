#include "fake_gpu.h"

#include <cstring>
#include <random>
#include <stdexcept>

#include "device/backends.h"
#include "plan/limits.h"

namespace mtc::test {
namespace {

constexpr std::byte kPoison{0xDE};

class FakeEvent final : public Event {
 public:
  FakeEvent(FakeGpu& gpu, std::shared_future<void> reached)
      : gpu_(&gpu), reached_(std::move(reached)) {}

  bool done() override {
    if (reached_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      return false;
    }
    gpu_->maybe_fail();
    return true;
  }
  const std::shared_future<void>& reached() const { return reached_; }

 private:
  FakeGpu* gpu_;
  std::shared_future<void> reached_;
};

struct Allocation {
  std::vector<std::byte> bytes;
  std::function<void(Allocation*)> free;
};

c10::DataPtr poisoned(int64_t bytes, std::function<void(Allocation*)> free) {
  auto* allocation = new Allocation{.bytes = std::vector(bytes, kPoison), .free = std::move(free)};
  const auto deleter = [](void* context) {
    auto* owner = static_cast<Allocation*>(context);
    std::exchange(owner->free, nullptr)(owner);
  };
  return {allocation->bytes.data(), allocation, deleter, c10::kCPU};
}

FakeGpu::Stall new_stall() {
  return {new std::promise<void>, [](std::promise<void>* release) {
            release->set_value();
            delete release;
          }};
}

}  // namespace

FakeStream::FakeStream() : thread_([this] { run(); }) {}

FakeStream::~FakeStream() {
  enqueue([this] { closing_ = true; });
  thread_.join();
}

void FakeStream::enqueue(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(work));
  changed_.notify_all();
}

bool FakeStream::idle() {
  const std::scoped_lock lock(mutex_);
  return queue_.empty();
}

void FakeStream::drain() {
  auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  enqueue([reached] { reached->set_value(); });
  future.wait();
}

void FakeStream::run() {
  std::minstd_rand random(std::random_device{}());
  std::unique_lock lock(mutex_);
  while (!closing_) {
    changed_.wait(lock, [&] { return !queue_.empty(); });
    const std::function<void()> work = std::move(queue_.front());
    lock.unlock();
    if (random() % 4 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    }
    work();
    lock.lock();
    queue_.pop_front();
  }
}

FakeGpu::Stall FakeGpu::stall(c10::Stream stream) {
  Stall stall = new_stall();
  enqueue(stream, [released = stall->get_future().share()] { released.wait(); });
  return stall;
}

FakeGpu::Stall FakeGpu::stall_at_copy(int64_t n) {
  Stall stall = new_stall();
  copy_released_ = stall->get_future().share();
  held_copy_ = n;
  return stall;
}

void FakeGpu::enqueue(c10::Stream stream, std::function<void()> work) {
  streams_.at(stream.id()).enqueue(std::move(work));
}

void FakeGpu::drain_all() {
  for (FakeStream& stream : streams_) {
    while (!stream.idle()) {
      std::this_thread::yield();
    }
  }
}

void FakeGpu::maybe_fail() {
  if (calls_until_failure_.fetch_sub(1) == 0) {
    throw std::runtime_error("injected failure");
  }
}

bool FakeGpu::is_idle(c10::Stream stream) {
  maybe_fail();
  return streams_.at(stream.id()).idle();
}

EventPtr FakeGpu::record(c10::Stream stream) {
  maybe_fail();
  auto reached = std::make_shared<std::promise<void>>();
  auto event = std::make_shared<FakeEvent>(*this, reached->get_future().share());
  enqueue(stream, [reached] { reached->set_value(); });
  return event;
}

void FakeGpu::wait(c10::Stream stream, Event& event) {
  maybe_fail();
  enqueue(stream, [reached = dynamic_cast<FakeEvent&>(event).reached()] { reached.wait(); });
}

void FakeGpu::drain(c10::Stream stream) noexcept {
  streams_.at(stream.id()).drain();
}

// As in PyTorch's allocator, a block stays valid for the work that is queued in its pool's stream.
c10::Storage FakeGpu::poisoned_storage(int64_t bytes, FakeStream* pool) {
  maybe_fail();
  ++live_allocations_;
  c10::DataPtr data = poisoned(bytes, [this, pool](Allocation* allocation) {
    --live_allocations_;
    if (pool == nullptr) {
      delete allocation;
    } else {
      pool->enqueue([allocation] { delete allocation; });
    }
  });
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data)};
}

void FakeGpu::allocate_from_blocks(int64_t count, int64_t block_bytes) {
  blocks_.assign(count * block_bytes, kPoison);
  block_bytes_ = block_bytes;
}

c10::Storage FakeGpu::allocate(int64_t bytes, c10::Stream stream) {
  if (blocks_.empty()) {
    return poisoned_storage(bytes, &streams_.at(stream.id()));
  }
  if (bytes > copy_reach(&blocks_.at(blocks_used_))) {
    blocks_used_ = round_up(blocks_used_, block_bytes_);
  }
  c10::DataPtr data(&blocks_.at(blocks_used_), c10::kCPU);
  blocks_used_ += round_up(bytes, kGranuleBytes);
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data)};
}

int64_t FakeGpu::copy_reach(const std::byte* into) {
  return blocks_.empty() ? 0 : block_bytes_ - ((into - blocks_.data()) % block_bytes_);
}

c10::Storage FakeGpu::allocate_pinned_result(int64_t bytes) {
  return poisoned_storage(bytes, nullptr);
}

c10::DataPtr FakeGpu::allocate_staging(int64_t bytes) {
  maybe_fail();
  return poisoned(bytes, [](Allocation* allocation) { delete allocation; });
}

void FakeGpu::copy(std::byte* into, const std::byte* from, int64_t bytes, c10::Stream stream) {
  maybe_fail();
  if (!blocks_.empty() && bytes > copy_reach(into)) {
    throw std::invalid_argument("the copy leaves its block");
  }
  if (copies_++ == held_copy_) {
    enqueue(stream, [released = copy_released_] { released.wait(); });
  }
  enqueue(stream, [=] { std::memcpy(into, from, bytes); });
}

void FakeGpu::copy_ranges(std::span<const Range> ranges, c10::Stream stream) {
  maybe_fail();
  enqueue(stream, [table = std::vector(ranges.begin(), ranges.end()), stream] {
    cpu_device().copy_ranges(table, stream);
  });
}

void FakeGpu::place(const Placements& placements, c10::Stream stream) {
  maybe_fail();
  enqueue(stream, [placements] { place_on_host(placements); });
}

void FakeGpu::render(const images::Launch& launch, c10::Stream stream) {
  maybe_fail();
  enqueue(stream, [launch] { images::run_on_host(launch); });
}

bool FakeGpu::is_pinned(const std::byte* data) {
  const std::scoped_lock lock(mutex_);
  const auto after = pinned_.upper_bound(data);
  return after != pinned_.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

void FakeGpu::pin(std::byte* data, int64_t bytes) {
  maybe_fail();
  const std::scoped_lock lock(mutex_);
  pinned_[data] = bytes;
}

void FakeGpu::unpin(std::byte* data) noexcept {
  const std::scoped_lock lock(mutex_);
  pinned_.erase(data);
}

size_t FakeGpu::pinned_ranges() {
  const std::scoped_lock lock(mutex_);
  return pinned_.size();
}

}  // namespace mtc::test
