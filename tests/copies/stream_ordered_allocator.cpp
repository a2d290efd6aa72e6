// A pluggable allocator that reuses a freed block at once, on the stream that it was made for. Like
// RMM's pool, it knows nothing of record_stream.

#include <dlfcn.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <utility>

namespace {

struct Blocks {
  std::mutex mutex;
  std::multimap<std::pair<void*, size_t>, void*> spare;
};

Blocks& blocks() {
  static auto* const instance = new Blocks;
  return *instance;
}

}  // namespace

// Through the driver, which PyTorch has loaded, so that building this needs no toolkit.
extern "C" void* take(size_t bytes, int /*device*/, void* stream) {
  const std::scoped_lock lock(blocks().mutex);
  if (auto spare = blocks().spare.extract({stream, bytes})) {
    return spare.mapped();
  }
  using Allocate = int (*)(void**, size_t);
  static const auto allocate =
      reinterpret_cast<Allocate>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAlloc_v2"));
  void* block = nullptr;
  return bytes > 0 && allocate(&block, bytes) == 0 ? block : nullptr;
}

extern "C" void give_back(void* block, size_t bytes, int /*device*/, void* stream) {
  const std::scoped_lock lock(blocks().mutex);
  blocks().spare.emplace(std::pair(stream, bytes), block);
}
