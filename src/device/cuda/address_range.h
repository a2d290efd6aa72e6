#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace mtc::cuda {

// The bytes from `data` to the end of the driver's allocation around it, or 0 if it does not say.
inline int64_t bytes_left_in_allocation(const std::byte* data) {
  // The runtime has loaded the driver by now. Linking it would fail the import without a GPU.
  static const auto attributes_of = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* function = driver == nullptr ? nullptr : dlsym(driver, "cuPointerGetAttributes");
    return reinterpret_cast<decltype(&cuPointerGetAttributes)>(function);
  }();
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  CUdeviceptr start = 0;
  size_t size = 0;
  std::array names{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 2> values{&start, &size};
  if (attributes_of == nullptr ||
      attributes_of(names.size(), names.data(), values.data(), address) != CUDA_SUCCESS) {
    return 0;
  }
  return start + size > address ? static_cast<int64_t>(start + size - address) : 0;
}

}  // namespace mtc::cuda
