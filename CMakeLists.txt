cmake_minimum_required(VERSION 3.24)
project(mtc_loader LANGUAGES CXX)

# setup.py finds these on the user's machine, and the scripts in tools/ fetch their own.
set(MTC_TORCH_INCLUDE_DIRS "" CACHE STRING "Headers of the torch to compile against")
set(MTC_TORCH_LIBRARY_DIRS "" CACHE STRING "Libraries of that torch")
set(MTC_TORCH_CXX11_ABI 1 CACHE STRING "That torch's _GLIBCXX_USE_CXX11_ABI")
set(MTC_CUDA_ROOT "" CACHE PATH "The CUDA Toolkit; empty to build without the CUDA back end")
set(MTC_TBB_ROOT "" CACHE PATH "The oneTBB to ship; empty to link the system's")

option(MTC_EXTENSION "Build the Python extension" ON)
option(MTC_TESTS "Build the C++ tests" OFF)
option(MTC_WERROR "Treat warnings as errors" OFF)
set(MTC_SANITIZE "" CACHE STRING "A value for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -fno-plt)
# GCC takes the inline storage of c10::SmallVector for a value that is read.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
if(MTC_WERROR)
  add_compile_options(-Werror)
endif()
if(MTC_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG")
  add_compile_options(-fsanitize=${MTC_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${MTC_SANITIZE})
  # oneTBB's graph_task::destruct_and_deallocate casts a task after destroying it.
  set_source_files_properties(src/engine/flow.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=vptr)
endif()

include(CheckIPOSupported)
check_ipo_supported(RESULT MTC_LTO)

find_package(Threads REQUIRED)
include(cmake/torch.cmake)
include(cmake/tbb.cmake)

set(image_sources
  src/images/jpeg/file.cpp
  src/images/jpeg/header.cpp
  src/images/launch.cpp
  src/images/program.cpp
  src/images/schedule.cpp)
# See Note [One arithmetic].
set_source_files_properties(${image_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Everything that needs neither Python nor CUDA.
add_library(mtc_core OBJECT
  src/plan/cast.cpp
  src/plan/gather.cpp
  src/plan/layout.cpp
  src/plan/leaf.cpp
  src/plan/slices.cpp
  src/plan/stream_copy.cpp
  src/plan/strides.cpp
  ${image_sources}
  src/device/cpu_device.cpp
  src/device/placement.cpp
  src/device/staging_pool.cpp
  src/device/trace.cpp
  src/sources/block.cpp
  src/sources/delivery_guess.cpp
  src/sources/file.cpp
  src/sources/mapping.cpp
  src/sources/slot_file.cpp
  src/engine/block_reserve.cpp
  src/engine/cpus.cpp
  src/engine/early_upload.cpp
  src/engine/early_uploader.cpp
  src/engine/engine.cpp
  src/engine/flow.cpp
  src/engine/gather_threads.cpp
  src/engine/graph_threads.cpp
  src/engine/late_scatter.cpp
  src/engine/mover.cpp
  src/engine/output_memory.cpp
  src/engine/placer.cpp
  src/engine/producer_wait.cpp
  src/engine/producers.cpp
  src/engine/renderer.cpp
  src/engine/results.cpp
  src/engine/scatter.cpp
  src/engine/sender.cpp
  src/engine/set_aside.cpp
  src/engine/settings.cpp
  src/engine/stager.cpp
  src/engine/tensor_maker.cpp
  src/engine/transfer.cpp)
# Its loops are a few instructions long, and on some Xeons much slower across a 32-byte boundary.
set_source_files_properties(src/plan/gather.cpp PROPERTIES COMPILE_OPTIONS -falign-loops=32)
target_include_directories(mtc_core PUBLIC src)
target_link_libraries(mtc_core PUBLIC mtc_torch mtc_tbb_headers Threads::Threads ${CMAKE_DL_LIBS})

if(MTC_EXTENSION)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(_C MODULE WITH_SOABI
    src/python/base/casts.cpp
    src/python/base/errors.cpp
    src/python/base/runtime.cpp
    src/python/base/tensor_object.cpp
    src/python/images/bindings.cpp
    src/python/module.cpp
    src/python/queue/batch_queue.cpp
    src/python/queue/bindings.cpp
    src/python/queue/host_lead_limiter.cpp
    src/python/queue/queued_batch.cpp
    src/python/queue/source_iterator.cpp
    src/python/queue/state_copy.cpp
    src/python/queue/thread_state.cpp
    src/python/queue/totals.cpp
    src/python/slot/hand_off.cpp
    src/python/slot/received_memory.cpp
    src/python/transfer/copy.cpp
    src/python/transfer/file_arrays.cpp
    src/python/transfer/last_steps.cpp
    src/python/transfer/out.cpp
    src/python/transfer/pairing.cpp
    src/python/transfer/write_watch.cpp
    src/python/walk/array_views.cpp
    src/python/walk/contiguity.cpp
    src/python/walk/record.cpp
    src/python/walk/rows.cpp
    src/python/walk/shaper.cpp
    src/python/walk/treatments.cpp
    src/python/walk/tree.cpp
    src/python/walk/walk_block.cpp
    src/python/walk/walk_images.cpp
    src/python/walk/walk_leaves.cpp
    src/python/walk/walk_pad.cpp
    src/python/walk/walker.cpp)
  # The walk calls across files for every leaf.
  set_target_properties(mtc_core _C PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${MTC_LTO})
  target_link_libraries(_C PRIVATE mtc_core ${torch_python_LIBRARY} ${shm_LIBRARY})
  # torch's libraries are loaded before ours, so the only path that we need is our own folder.
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS _C LIBRARY DESTINATION .)
  mtc_ship_tbb(_C)

  if(MTC_CUDA_ROOT)
    include(cmake/cuda.cmake)
  else()
    target_sources(_C PRIVATE src/device/no_cuda.cpp)
  endif()
endif()

if(MTC_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
