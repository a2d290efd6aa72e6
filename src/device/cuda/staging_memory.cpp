#include "device/cuda/staging_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <future>
#include <memory>
#include <vector>

#include "device/cuda/scope.h"
#include "plan/limits.h"

namespace mtc::cuda {
namespace {

constexpr int64_t kHugePage = 2 * kMiB;
// What one thread brings into memory.
constexpr int64_t kShare = 8 * kMiB;
constexpr int64_t kMostThreads = 8;

// Locking huge pages that several threads have touched takes a fifth of cudaHostAlloc's time, which
// a process's first large copy waits for.
class HugePages {
 public:
  explicit HugePages(int64_t bytes)
      : mapped_bytes_(bytes + kHugePage),
        mapping_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                      -1, 0)) {
    // A fork would otherwise copy the locked pages, or leave us with new ones that are not locked.
    if (mapping_ == MAP_FAILED || madvise(mapping_, mapped_bytes_, MADV_DONTFORK) != 0) {
      return;
    }
    madvise(mapping_, mapped_bytes_, MADV_HUGEPAGE);
    void* data = mapping_;
    size_t room = mapped_bytes_;
    touch(static_cast<std::byte*>(std::align(kHugePage, bytes, data, room)), bytes);
    if (cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped) ==
        cudaSuccess) {
      locked_ = data;
    } else {
      forget_error();
    }
  }

  ~HugePages() {
    if (locked_ != nullptr && cudaHostUnregister(locked_) != cudaSuccess) {
      forget_error();
    }
    if (mapping_ != MAP_FAILED) {
      munmap(mapping_, mapped_bytes_);
    }
  }

  HugePages(const HugePages&) = delete;
  HugePages& operator=(const HugePages&) = delete;

  // Null if the system has refused any step.
  void* locked() const { return locked_; }

 private:
  static void touch(std::byte* data, int64_t bytes) {
    const int64_t share = std::max(kShare, round_up(bytes / kMostThreads, kHugePage));
    std::vector<std::future<void>> touches;
    for (int64_t begin = 0; begin < bytes; begin += share) {
      // With no thread to be had, get() does the work.
      touches.push_back(std::async([data, begin, end = std::min(begin + share, bytes)] {
        for (int64_t offset = begin; offset < end; offset += 4 * kKiB) {
          data[offset] = {};
        }
      }));
    }
    for (std::future<void>& touched : touches) {
      touched.get();
    }
  }

  size_t mapped_bytes_;
  void* mapping_;
  void* locked_ = nullptr;
};

}  // namespace

c10::DataPtr allocate_staging_memory(int64_t bytes) {
  auto pages = std::make_unique<HugePages>(bytes);
  if (void* data = pages->locked()) {
    const auto free = [](void* owner) { delete static_cast<HugePages*>(owner); };
    return {data, pages.release(), free, c10::kCPU};
  }
  pages.reset();
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable), "allocate pinned staging memory");
  return {data, data, [](void* block) { cudaFreeHost(block); }, c10::kCPU};
}

bool can_read_staging_memory(c10::DeviceIndex device) {
  int can = 0;
  check(cudaDeviceGetAttribute(&can, cudaDevAttrCanUseHostPointerForRegisteredMem, device),
        "read a device's attributes");
  return can != 0;
}

}  // namespace mtc::cuda
