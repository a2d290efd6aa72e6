#include <algorithm>

#include "device/cuda/copy_ranges.h"

namespace mtc::cuda {
namespace {

constexpr unsigned kThreads = 128;
// A longer range is spread over several blocks.
constexpr uint32_t kBytesPerBlock = 16 * 1024;

// The table travels as the kernel's argument, so there is no memory to keep alive while the launch
// waits in its stream. Every GPU takes 4 KiB, and all that CUDA 13 knows take more.
constexpr size_t kSmallTable = 4096 / sizeof(Range);
constexpr size_t kLargeTable = CUDART_VERSION >= 13000 ? 4 * kSmallTable : kSmallTable;

template <size_t kCapacity>
struct Table {
  Range ranges[kCapacity];
};

// Returns the bytes that whole words cover.
template <typename Word>
__device__ uint32_t copy_words(const Range& range) {
  const uint32_t words = range.bytes / sizeof(Word);
  for (uint32_t word = threadIdx.x; word < words; word += kThreads) {
    reinterpret_cast<Word*>(range.into)[word] = reinterpret_cast<const Word*>(range.from)[word];
  }
  return words * sizeof(Word);
}

template <size_t kCapacity>
__global__ void copy_ranges(const Table<kCapacity> table) {
  const Range range = table.ranges[blockIdx.x];
  const uintptr_t address_bits =
      reinterpret_cast<uintptr_t>(range.from) | reinterpret_cast<uintptr_t>(range.into);
  uint32_t copied = 0;
  if (address_bits % sizeof(uint4) == 0) {
    copied = copy_words<uint4>(range);
  } else if (address_bits % sizeof(uint32_t) == 0) {
    copied = copy_words<uint32_t>(range);
  }
  const size_t end = size_t{range.bytes} + range.zeros;
  for (size_t at = copied + threadIdx.x; at < end; at += kThreads) {
    range.into[at] = at < range.bytes ? range.from[at] : std::byte{0};
  }
}

template <size_t kCapacity>
cudaError_t launch(const Range* ranges, size_t count, cudaStream_t stream) {
  Table<kCapacity> table{};
  unsigned used = 0;
  for (size_t index = 0; index < count; ++index) {
    Range rest = ranges[index];
    bool last_part = false;
    while (!last_part) {
      const uint32_t bytes = std::min(rest.bytes, kBytesPerBlock);
      last_part = bytes == rest.bytes;
      table.ranges[used++] = {rest.from, rest.into, bytes, last_part ? rest.zeros : 0};
      rest = {rest.from + bytes, rest.into + bytes, rest.bytes - bytes, rest.zeros};
      if (used == kCapacity || (last_part && index + 1 == count)) {
        void* arguments[] = {&table};
        const cudaError_t status =
            cudaLaunchKernel(copy_ranges<kCapacity>, used, kThreads, arguments, 0, stream);
        if (status != cudaSuccess) {
          return status;
        }
        used = 0;
      }
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_copy_ranges(const Range* ranges, size_t count, cudaStream_t stream) {
  return count > kSmallTable ? launch<kLargeTable>(ranges, count, stream)
                             : launch<kSmallTable>(ranges, count, stream);
}

}  // namespace mtc::cuda
