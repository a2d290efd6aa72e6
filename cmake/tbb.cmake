# Defines mtc_tbb_headers, TBB_LIBRARY and mtc_ship_tbb().

add_library(mtc_tbb_headers INTERFACE)
if(MTC_TBB_ROOT)
  set(TBB_LIBRARY ${MTC_TBB_ROOT}/lib/libtbb.so.12)
  target_include_directories(mtc_tbb_headers SYSTEM BEFORE INTERFACE ${MTC_TBB_ROOT}/include)
else()
  find_package(TBB 2021.8 QUIET)
  if(NOT TBB_FOUND)
    message(FATAL_ERROR "This build of mtc_loader needs the system's oneTBB, 2021.8 or later. "
      "Install it, for example with `apt-get install libtbb-dev`, or set CMAKE_PREFIX_PATH.")
  endif()
  set(TBB_LIBRARY TBB::tbb)
  target_link_libraries(mtc_tbb_headers INTERFACE TBB::tbb)
endif()

# Asked for libtbb.so.12, the loader would settle for any older copy that is already loaded. So the
# target asks for a private name, and the library is installed under it. Intel's licence forbids
# changing the file, SONAME included, so the name comes from linking an empty library instead.
function(mtc_ship_tbb target)
  if(NOT MTC_TBB_ROOT)
    return()
  endif()
  file(CONFIGURE OUTPUT tbb_name.cpp CONTENT "")
  add_library(mtc_tbb SHARED ${CMAKE_CURRENT_BINARY_DIR}/tbb_name.cpp)
  target_link_libraries(${target} PRIVATE -Wl,--push-state,--no-as-needed mtc_tbb -Wl,--pop-state)
  file(REAL_PATH ${TBB_LIBRARY} library)
  install(PROGRAMS ${library} DESTINATION . RENAME libmtc_tbb.so)
  # For other libraries in the process. See mtc_loader/_tbb.py.
  install(PROGRAMS ${library} DESTINATION . RENAME libmtc_tbb_spare.so)
endfunction()
