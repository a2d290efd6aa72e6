#include "engine/block_reserve.h"

#include <pthread.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/cpus.h"

namespace mtc {
namespace {

int64_t bytes_on(size_t shelf) {
  return static_cast<int64_t>(shelf + 1) * kGranuleBytes;
}

}  // namespace

BlockReserve::BlockReserve(const DeviceStream& pool, std::chrono::milliseconds lifetime)
    : pool_(pool), lifetime_(lifetime), thread_([this, cpus = Cpus::of_process()] {
        pthread_setname_np(pthread_self(), "mtc_reserve");
        cpus.bind(0);
        run();
      }) {}

std::vector<c10::Storage> BlockReserve::take(std::span<const int64_t> sizes, Need need) {
  std::vector<c10::Storage> taken(sizes.size());
  if (!pool_.device->tracks_use()) {
    return taken;  // The user has chosen where memory is to come from.
  }
  std::unique_lock lock(mutex_);
  Counts asked{};
  // Blocks that were allocated together share an event, which need not be asked about again.
  EventPtr pending;
  const auto suits = [&](const Block& block) {
    if (need == Need::kAny || (block.idle_after != pending && block.idle_after->done())) {
      return true;
    }
    pending = block.idle_after;
    return false;
  };
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] == 0 || sizes[index] > bytes_on(kShelves - 1)) {
      continue;
    }
    const size_t shelf = (sizes[index] - 1) / kGranuleBytes;
    ++asked[shelf];
    if (std::deque<Block>& blocks = shelves_[shelf]; !blocks.empty() && suits(blocks.front())) {
      taken[index] = std::move(blocks.front().storage);
      taken[index].set_nbytes(sizes[index]);
      blocks.pop_front();
    }
  }
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    wanted_[shelf] = std::max(wanted_[shelf], 2 * asked[shelf]);
  }
  was_asked_ = true;
  lock.unlock();
  changed_.notify_one();
  return taken;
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
  const auto has_news = [&] { return was_asked_ || stopping_; };
  std::unique_lock lock(mutex_);
  while (true) {
    if (!changed_.wait_for(lock, lifetime_, has_news) || stopping_) {
      shelves_ = {};
      wanted_ = {};
      changed_.wait(lock, has_news);
    }
    if (stopping_) {
      return;
    }
    was_asked_ = false;
    const Counts counts = missing();
    lock.unlock();
    Shelves fresh = allocate(counts);
    lock.lock();
    for (size_t shelf = 0; shelf < kShelves; ++shelf) {
      std::ranges::move(fresh[shelf], std::back_inserter(shelves_[shelf]));
    }
  }
}

BlockReserve::Counts BlockReserve::missing() const {
  Counts counts{};
  int64_t room = kMostBytes - stocked_bytes();
  for (size_t shelf = 0; shelf < kShelves; ++shelf) {
    const size_t lacking = wanted_[shelf] - std::min(wanted_[shelf], shelves_[shelf].size());
    counts[shelf] = std::min<size_t>(lacking, room / bytes_on(shelf));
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

BlockReserve::Shelves BlockReserve::allocate(const Counts& counts) const {
  try {
    Shelves fresh;
    const auto visit = pool_.device->visit();
    for (size_t shelf = 0; shelf < kShelves; ++shelf) {
      while (fresh[shelf].size() < counts[shelf]) {
        fresh[shelf].push_back(
            {.storage = pool_.device->allocate(bytes_on(shelf), pool_.stream), .idle_after = {}});
      }
    }
    const EventPtr allocated = pool_.device->record(pool_.stream);
    for (std::deque<Block>& blocks : fresh) {
      for (Block& block : blocks) {
        block.idle_after = allocated;
      }
    }
    return fresh;
  } catch (const std::exception&) {
    return {};  // A batch that allocates for itself meets the same error in its place, or none.
  }
}

}  // namespace mtc
