#include "engine/set_aside.h"

#include <c10/util/Exception.h>

#include <new>

#include "engine/copy_queue.h"
#include "plan/limits.h"

namespace mtc {
namespace {

int64_t room_for(const Leaf& leaf, const DeviceStream& gpu) {
  return holds(gpu, leaf) ? round_up(leaf.bytes, kCacheLine) : 0;
}

int64_t room_for(const LeafList& leaves, const DeviceStream& gpu) {
  int64_t bytes = 0;
  for (const Leaf& leaf : leaves) {
    bytes += room_for(leaf, gpu);
  }
  return bytes;
}

}  // namespace

int64_t bytes_to_set_aside(const Request& request) {
  int64_t bytes = 0;
  for (const DeviceStream& gpu : request.gpus) {
    bytes += room_for(request.leaves, gpu);
  }
  return bytes;
}

std::vector<c10::Storage> set_aside(Request& request) {
  std::vector<c10::Storage> copies(request.gpus.size());
  try {
    for (size_t index = 0; index < copies.size(); ++index) {
      const DeviceStream& gpu = request.gpus[index];
      if (const int64_t bytes = room_for(request.leaves, gpu); bytes > 0) {
        copies[index] = gpu.device->allocate(bytes, gpu.stream);
      }
    }
  } catch (const c10::OutOfMemoryError&) {
    return {};
  } catch (const std::bad_alloc&) {
    return {};
  }
  for (size_t index = 0; index < copies.size(); ++index) {
    if (!copies[index]) {
      continue;
    }
    const DeviceStream& gpu = request.gpus[index];
    CopyQueue queue(gpu);
    std::byte* into = bytes_of(copies[index]);
    for (Leaf& leaf : request.leaves) {
      if (const int64_t bytes = room_for(leaf, gpu); bytes > 0) {
        queue.add(into, leaf.data, leaf.bytes);
        leaf.data = into;
        into += bytes;
      }
    }
    queue.flush();
  }
  return copies;
}

}  // namespace mtc
