find_package(Catch2 3 CONFIG REQUIRED)
include(Catch)

# One program per layer, from the folder of the same name.
function(troupe_tests folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE troupe::${folder} Catch2::Catch2WithMain ${ARGN})
  target_include_directories(test_${folder} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(test_${folder} PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  if(NOT folder STREQUAL io)
    target_compile_options(test_${folder} PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/support/prelude.hpp)
  endif()
  troupe_warnings(test_${folder})
  catch_discover_tests(test_${folder} TEST_PREFIX "${folder}: " DISCOVERY_MODE PRE_TEST EXTRA_ARGS --warn NoAssertions
    PROPERTIES TIMEOUT 600 ENVIRONMENT UCX_NET_DEVICES=lo)
endfunction()

troupe_tests(io)
troupe_tests(kernels hwy::hwy)
troupe_tests(engine)
troupe_tests(actors caf::core)
