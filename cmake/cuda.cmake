# Adds the CUDA back end to the extension. nvcc is called directly because CMake's own detection
# fails on a toolkit made of NVIDIA's wheels. The kernels include no torch header.

mtc_find_torch_library(c10_cuda)
mtc_find_torch_library(torch_cuda)
file(GLOB cuda_targets ${MTC_CUDA_ROOT}/targets/*)
find_path(cuda_include cuda_runtime_api.h
  PATHS ${MTC_CUDA_ROOT} ${cuda_targets} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(cudart NAMES cudart libcudart.so.13 libcudart.so.12
  PATHS ${MTC_CUDA_ROOT} ${cuda_targets} PATH_SUFFIXES lib64 lib lib/${CMAKE_LIBRARY_ARCHITECTURE}
  NO_DEFAULT_PATH NO_CACHE REQUIRED)

# all-major gives machine code for each major architecture, and the newest one's PTX for later GPUs.
foreach(name copy_ranges place render)
  set(kernel ${PROJECT_SOURCE_DIR}/src/device/cuda/${name}.cu)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${MTC_CUDA_ROOT}/bin/nvcc -std=c++20 -O3 -arch=all-major -ccbin ${CMAKE_CXX_COMPILER}
      --expt-relaxed-constexpr --fmad=false
      -allow-unsupported-compiler -Xcompiler=-fPIC,-fvisibility=hidden -I${PROJECT_SOURCE_DIR}/src
      -MD -MF ${name}.d -c ${kernel} -o ${name}.o
    DEPENDS ${kernel}
    DEPFILE ${name}.d
    VERBATIM)
  target_sources(_C PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
endforeach()

# No other file sees the toolkit, so that ccache shares their objects between back ends.
set(cuda_sources src/device/cuda/cuda_device.cpp src/device/cuda/pool_watch.cpp
  src/device/cuda/staging_memory.cpp)
target_sources(_C PRIVATE ${cuda_sources})
set_source_files_properties(${cuda_sources} PROPERTIES COMPILE_OPTIONS "-isystem;${cuda_include}")
target_link_libraries(_C PRIVATE ${c10_cuda_LIBRARY} ${torch_cuda_LIBRARY} ${cudart})

if(EXISTS ${cuda_include}/nvtx3/nvToolsExt.h)
  set_source_files_properties(src/device/trace.cpp PROPERTIES
    COMPILE_DEFINITIONS MTC_WITH_NVTX COMPILE_OPTIONS "-isystem;${cuda_include}")
endif()
