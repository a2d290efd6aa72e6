#include "engine/mover.h"

#include "plan/limits.h"

namespace mtc {

void Mover::add(const c10::Storage& storage) {
  // A checkpoint may not fit the GPU twice.
  constexpr int64_t kMostTwice = 64 * kMiB;
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  if (bytes == 0) {
    return;
  }
  moves_.push_back(
      {.storage = storage, .fresh = consumer_.device->allocate(bytes, consumer_.stream)});
  copies_.add(bytes_of(moves_.back().fresh), bytes_of(storage), bytes);
  bytes_ += bytes;
  if (bytes_ >= kMostTwice) {
    flush();
  }
}

void Mover::flush() {
  if (moves_.empty()) {
    return;
  }
  Device& device = *consumer_.device;
  copies_.flush();
  copied_ = device.record(consumer_.stream);
  for (const c10::Stream pool : pools_) {
    device.wait(pool, *copied_);
  }
  for (const Move& move : moves_) {
    move.storage.set_data_ptr_noswap(std::move(move.fresh.mutable_data_ptr()));
  }
  moves_.clear();
  bytes_ = 0;
}

}  // namespace mtc
