#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace mtc::cuda {

// Whether the driver answered. For an address that it does not know, its answers are zeros.
template <size_t kCount>
bool ask_driver(const std::byte* data, std::array<CUpointer_attribute, kCount> questions,
                std::array<void*, kCount> answers) {
  // The runtime has loaded the driver by now. Linking it would fail the import without a GPU.
  static const auto attributes_of = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* function = driver == nullptr ? nullptr : dlsym(driver, "cuPointerGetAttributes");
    return reinterpret_cast<decltype(&cuPointerGetAttributes)>(function);
  }();
  return attributes_of != nullptr &&
         attributes_of(kCount, questions.data(), answers.data(),
                       reinterpret_cast<CUdeviceptr>(data)) == CUDA_SUCCESS;
}

// The bytes from `data` to the end of the driver's allocation around it, or 0 if it does not say.
inline int64_t bytes_left_in_allocation(const std::byte* data) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  CUdeviceptr start = 0;
  size_t size = 0;
  if (!ask_driver<2>(data, {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE},
                     {&start, &size})) {
    return 0;
  }
  return start + size > address ? static_cast<int64_t>(start + size - address) : 0;
}

// Cheaper than the runtime's query, which matters where every leaf of a batch is asked about.
inline bool is_surely_pageable(const std::byte* data) {
  unsigned type = 0;
  return ask_driver<1>(data, {CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, {&type}) && type == 0;
}

}  // namespace mtc::cuda
