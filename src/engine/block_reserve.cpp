#include "engine/block_reserve.h"

#include <pthread.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/cpus.h"

namespace mtc {
namespace {

constexpr auto kPatienceForOneBlock = std::chrono::microseconds(3);

// An empty block has no shelf, and gets a number past them all.
size_t shelf_for(int64_t bytes) {
  return static_cast<size_t>(bytes - 1) / kGranuleBytes;
}

int64_t bytes_on(size_t shelf) {
  return static_cast<int64_t>(shelf + 1) * kGranuleBytes;
}

}  // namespace

void BlockReserve::Shelf::add(std::vector<c10::DataPtr>& blocks) {
  if (taken_ >= size()) {
    blocks_.erase(blocks_.begin(), blocks_.begin() + static_cast<ptrdiff_t>(taken_));
    taken_ = 0;
  }
  std::ranges::move(blocks, std::back_inserter(blocks_));
}

BlockReserve::BlockReserve(const DeviceStream& pool, std::chrono::milliseconds lifetime)
    : pool_(pool), lifetime_(lifetime), thread_([this, cpus = Cpus::of_process()] {
        pthread_setname_np(pthread_self(), "mtc_reserve");
        cpus.bind(0);
        run();
      }) {}

std::vector<c10::DataPtr> BlockReserve::take(std::span<const int64_t> sizes, Need need) {
  std::vector<c10::DataPtr> taken(sizes.size());
  if (!pool_.device->tracks_use()) {
    return taken;  // The user has chosen where memory is to come from.
  }
  Counts asked{};
  for (const int64_t size : sizes) {
    if (const size_t shelf = shelf_for(size); shelf < kShelves) {
      ++asked[shelf];
    }
  }
  turns_->wait_while_held();
  std::unique_lock lock(mutex_);
  if (need == Need::kIdle && idle_after_ && idle_after_->done()) {
    fresh_ = {};
    idle_after_.reset();
  }
  const Counts kept = need == Need::kIdle ? fresh_ : Counts{};
  for (size_t index = 0; index < sizes.size(); ++index) {
    const size_t shelf = shelf_for(sizes[index]);
    if (shelf < kShelves && shelves_[shelf].size() > kept[shelf]) {
      taken[index] = shelves_[shelf].take();
    }
  }
  std::ranges::transform(asked_, asked, asked_.begin(), std::ranges::max);
  expires_at_ = Clock::now() + lifetime_;
  const Stock stock = stock_for(asked);
  if (stock == Stock::kShort && stock_ != Stock::kEnough) {  // The last call's refill is not over.
    turns_->hold_callers(Clock::now() + (sizes.size() * kPatienceForOneBlock));
  }
  if (stock > stock_) {
    stock_ = stock;
    lock.unlock();
    changed_.notify_one();
  }
  return taken;
}

BlockReserve::Stock BlockReserve::stock_for(const Counts& asked) const {
  Stock stock = Stock::kEnough;
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    if (const size_t left = shelves_[shelf].size(); left < kBatchesAhead / 2 * asked[shelf]) {
      stock = std::max(stock, left < asked[shelf] ? Stock::kShort : Stock::kLow);
    }
  }
  return stock;
}

void BlockReserve::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  std::call_once(joined_, [&] { thread_.join(); });
}

int64_t BlockReserve::bytes() {
  const std::scoped_lock lock(mutex_);
  return stocked_bytes();
}

void BlockReserve::run() {
  // Just after take(), the caller frees the last batch and starts its step.
  constexpr auto kPause = std::chrono::milliseconds(1);
  const auto is_wanted = [&] { return stock_ != Stock::kEnough || stopping_; };
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!is_wanted() && Clock::now() >= expires_at_) {
      free_all(lock);
      changed_.wait(lock, is_wanted);
    } else if (changed_.wait_until(lock, Deadline(expires_at_), is_wanted)) {
      changed_.wait_for(lock, kPause, [&] { return stock_ == Stock::kShort || stopping_; });
      while (!stopping_ && refill(lock)) {
      }
      stock_ = Stock::kEnough;
    }
  }
  free_all(lock);
}

void BlockReserve::free_all(std::unique_lock<std::mutex>& lock) {
  auto shelves = std::exchange(shelves_, {});
  asked_ = {};
  lock.unlock();
  shelves = {};
  lock.lock();
}

BlockReserve::Counts BlockReserve::missing() const {
  Counts counts{};
  int64_t room = kMostBytes - stocked_bytes();
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    const size_t wanted = kBatchesAhead * asked_[shelf];
    const size_t lacking = wanted - std::min(wanted, shelves_[shelf].size());
    counts[shelf] = std::min({lacking, asked_[shelf], static_cast<size_t>(room / bytes_on(shelf))});
    room -= static_cast<int64_t>(counts[shelf]) * bytes_on(shelf);
  }
  return counts;
}

int64_t BlockReserve::stocked_bytes() const {
  int64_t bytes = 0;
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    bytes += std::ssize(shelves_[shelf]) * bytes_on(shelf);
  }
  return bytes;
}

bool BlockReserve::refill(std::unique_lock<std::mutex>& lock) {
  const Counts counts = missing();
  lock.unlock();
  std::array<std::vector<c10::DataPtr>, kShelves> made;
  EventPtr allocated;
  try {
    const auto visit = pool_.device->visit();
    c10::Storage storage;
    for (size_t shelf = 0; shelf < kShelves; ++shelf) {
      while (made[shelf].size() < counts[shelf]) {
        turns_->in_turn([&] { storage = pool_.device->allocate(bytes_on(shelf), pool_.stream); });
        made[shelf].push_back(std::move(storage.mutable_data_ptr()));
      }
    }
    if (storage) {
      allocator_.store(storage.allocator(), std::memory_order_relaxed);
      allocated = pool_.device->record(pool_.stream);
    }
  } catch (const std::exception&) {
    made = {};  // A batch that allocates for itself meets the same error in its place, or none.
  }
  lock.lock();
  turns_->release_callers();
  if (!allocated) {
    return false;
  }
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    fresh_[shelf] = std::min(fresh_[shelf], shelves_[shelf].size()) + counts[shelf];
    shelves_[shelf].add(made[shelf]);
  }
  idle_after_ = std::move(allocated);
  return true;
}

}  // namespace mtc
