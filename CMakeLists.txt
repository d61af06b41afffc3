cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX)

option(TROUPE_TESTS "Build the tests and benchmarks" ON)
option(TROUPE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

troupe_layer(io
  PUBLIC nlohmann_json::nlohmann_json fmt::fmt Threads::Threads
  PRIVATE CURL::libcurl OpenSSL::SSL PkgConfig::pcre2 PkgConfig::ucc PkgConfig::ucx PkgConfig::utf8proc
          PkgConfig::xxhash)
set_source_files_properties(io/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
set_source_files_properties(io/hash_avx512.cpp PROPERTIES COMPILE_OPTIONS -mavx512f)

troupe_layer(kernels PUBLIC troupe::io torch OpenMP::OpenMP_CXX PRIVATE hwy::hwy)
# The kernels gain nothing from the targets between SSE2, AVX2 and plain AVX-512, and each one is compiled in full.
target_compile_definitions(troupe_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

troupe_layer(models PUBLIC troupe::kernels)
troupe_layer(engine PUBLIC troupe::models)
troupe_layer(actors PUBLIC troupe::engine PRIVATE caf::core caf::io)
set_property(SOURCE engine/cluster/invitation.cpp cli/main.cpp
  PROPERTY COMPILE_DEFINITIONS TROUPE_VERSION="${PROJECT_VERSION}")

troupe_program(troupe troupe::actors cli/main.cpp cli/commands.cpp cli/worker.cpp)
target_link_libraries(troupe PRIVATE CLI11::CLI11)
troupe_program(example_minimal troupe::actors examples/minimal.cpp)

if(TROUPE_TESTS)
  troupe_program(bench_logprob_head troupe::kernels bench/logprob_head.cpp)
  troupe_program(bench_all_reduce troupe::engine bench/all_reduce.cpp)
  troupe_program(bench_activations troupe::engine bench/activations.cpp)
  enable_testing()
  add_subdirectory(tests)
endif()
