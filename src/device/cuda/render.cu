// The GPU's way to run the image kernels. See Note [One arithmetic].

#include "device/cuda/render.h"
#include "images/jpeg/scan.h"
#include "images/passes.h"

namespace mtc::cuda {
namespace {

using namespace images;

constexpr uint32_t kPassThreads = 256;

struct ThreadBlock {
  template <typename Work>
  __device__ void each(uint32_t count, Work work) const {
    for (uint32_t index = threadIdx.x; index < count; index += kDecodingThreads) {
      work(index);
    }
    __syncthreads();
  }

  template <typename Test>
  __device__ bool any(uint32_t count, Test test) const {
    bool found = false;
    for (uint32_t index = threadIdx.x; index < count; index += kDecodingThreads) {
      found |= test(index);
    }
    return __syncthreads_or(found) != 0;
  }
};

__global__ void __launch_bounds__(kDecodingThreads, 2) decode_scans(const Decoding* decodings) {
  __shared__ ScanWorkspace workspace;
  ScanDecoder(decodings[blockIdx.x], workspace).run(ThreadBlock());
}

template <typename Kernels>
__device__ __forceinline__ void run_tile(const Pass* passes, uint32_t count) {
  uint32_t low = 0;
  for (uint32_t high = count; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (passes[middle].first_tile <= blockIdx.x ? low : high) = middle;
  }
  const Pass& pass = passes[low];
  const uint32_t first = (blockIdx.x - pass.first_tile) * kTileItems;
  const uint32_t items = min(pass.items - first, kTileItems);
  visit_kernel(Kernels{}, pass, [&](const auto& kernel) {
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < items; item += kPassThreads) {
      kernel(first + item);
    }
  });
}

__global__ void __launch_bounds__(kPassThreads)
    transform_blocks(const Pass* passes, uint32_t count) {
  run_tile<TransformKernels>(passes, count);
}

__global__ void __launch_bounds__(kPassThreads, 4) make_pixels(const Pass* passes, uint32_t count) {
  run_tile<PixelKernels>(passes, count);
}

}  // namespace

cudaError_t launch_render(const Launch& launch, cudaStream_t stream) {
  Address list = launch.list;
  uint32_t count = launch.count;
  void* arguments[] = {&list, &count};
  if (launch.kind == Launch::Kind::kScans) {
    return cudaLaunchKernel(decode_scans, launch.tiles, kDecodingThreads, arguments, 0, stream);
  }
  const auto kernel = launch.kind == Launch::Kind::kTransforms ? transform_blocks : make_pixels;
  return cudaLaunchKernel(kernel, launch.tiles, kPassThreads, arguments, 0, stream);
}

}  // namespace mtc::cuda
