#include "engine/early_upload.h"

#include <algorithm>
#include <utility>

#include "device/backoff.h"
#include "device/trace.h"
#include "sources/block.h"

namespace mtc {

EarlyUpload::EarlyUpload(std::unique_ptr<SlotLease> lease, Device& target)
    : lease_(std::move(lease)), lane_{.device = &target, .stream = target.stream(Lane::kFree)} {
  const TraceRange range("mtc_loader::upload_early");
  const auto visit = target.visit();
  Mapping& memory = lease_->memory();
  if (!target.is_host()) {
    memory.pin(target);
  }
  for (const std::span<const std::byte> from : buffers_of(memory.view())) {
    if (!from.empty()) {
      buffers_.push_back(
          {.from = from, .storage = target.allocate(std::ssize(from), lane_.stream)});
    }
  }
  try {
    for (const auto& [from, storage] : buffers_) {
      target.copy(bytes_of(storage), from.data(), std::ssize(from), lane_.stream);
    }
    end_ = target.record(lane_.stream);
  } catch (...) {
    target.drain(lane_.stream);
    throw;
  }
}

EarlyUpload::~EarlyUpload() {
  try {
    for (Backoff backoff; !end_->done(); backoff.pause()) {
    }
  } catch (const std::exception&) {
    lane_.device->drain(lane_.stream);
  }
}

c10::Storage EarlyUpload::take(const std::byte* from, int64_t bytes) {
  const auto found = std::ranges::lower_bound(
      buffers_, from, {}, [](const Uploaded& buffer) { return buffer.from.data(); });
  const bool matches =
      found != buffers_.end() && found->from.data() == from && std::ssize(found->from) == bytes;
  return matches ? std::exchange(found->storage, {}) : c10::Storage();
}

}  // namespace mtc
