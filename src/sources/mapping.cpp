#include "sources/mapping.h"

#include <sys/mman.h>

#include "sources/descriptor.h"

namespace mtc {

Mapping::Mapping(int fd, int64_t offset, int64_t bytes)
    : data_(static_cast<std::byte*>(
          mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, offset))),
      offset_(offset),
      bytes_(bytes),
      process_(getpid()) {
  if (data_ == MAP_FAILED) {
    throw_errno("cannot map shared memory");
  }
  madvise(data_, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (process_ != getpid()) {
    return;
  }
  if (pinned()) {
    pinned_by_.load()->unpin(data_);
  }
  munmap(data_, bytes_);
}

void Mapping::pin(Device& gpu) {
  const std::scoped_lock lock(pinning_);
  if (!pinned()) {
    gpu.pin(data_, bytes_);
    pinned_by_ = &gpu;
  }
}

}  // namespace mtc
