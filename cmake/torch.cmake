# torch's own CMake package wants a whole CUDA Toolkit even for CPU code, so it is not used.

macro(mtc_find_torch_library name)
  unset(${name}_LIBRARY)
  find_library(${name}_LIBRARY ${name}
    PATHS ${MTC_TORCH_LIBRARY_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
endmacro()

mtc_find_torch_library(c10)
mtc_find_torch_library(shm)
mtc_find_torch_library(torch_cpu)
mtc_find_torch_library(torch_python)

add_library(mtc_torch INTERFACE)
target_include_directories(mtc_torch SYSTEM INTERFACE ${MTC_TORCH_INCLUDE_DIRS})
target_compile_definitions(mtc_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${MTC_TORCH_CXX11_ABI})
target_link_libraries(mtc_torch INTERFACE ${c10_LIBRARY} ${torch_cpu_LIBRARY})
