# The system's GoogleTest, or else a download.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(mtc_tests
  block_test.cpp
  callers_stream_test.cpp
  cast_test.cpp
  download_test.cpp
  early_upload_test.cpp
  failure_test.cpp
  fake_gpu.cpp
  flow_test.cpp
  images_test.cpp
  placer_test.cpp
  plan_test.cpp
  reserve_test.cpp
  rows_test.cpp
  seams_test.cpp
  slot_file_test.cpp
  tensor_maker_test.cpp
  transfer_test.cpp
  wakeup_test.cpp)
target_link_libraries(mtc_tests PRIVATE mtc_core ${TBB_LIBRARY} GTest::gtest_main)
# Linked against torch's CPU library alone, some builds of which leave CUDA's symbols open.
target_link_options(mtc_tests PRIVATE -Wl,--allow-shlib-undefined)

add_test(NAME mtc_tests COMMAND mtc_tests)
set_tests_properties(mtc_tests PROPERTIES TIMEOUT 900)
