cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX)

option(TROUPE_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(TROUPE_BACKEND cpu CACHE STRING "cpu or cuda")
set(TROUPE_PACK "" CACHE PATH "Builds only what scripts/gpu-check runs, on the libraries in this folder")
set(TROUPE_SANITIZE "" CACHE STRING "address,undefined or thread")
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

if(TROUPE_BACKEND STREQUAL cuda)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  set(TORCH_CUDA_ARCH_LIST 9.0)
  enable_language(CUDA)
elseif(NOT TROUPE_BACKEND STREQUAL cpu)
  message(FATAL_ERROR "TROUPE_BACKEND is ${TROUPE_BACKEND}, but must be cpu or cuda")
endif()

if(TROUPE_PACK)
  include(cmake/packed_dependencies.cmake)
else()
  include(cmake/dependencies.cmake)
endif()
include(cmake/layers.cmake)
include(cmake/sanitizers.cmake)

troupe_layer(io
  PUBLIC nlohmann_json::nlohmann_json fmt::fmt Threads::Threads
  PRIVATE CURL::libcurl OpenSSL::SSL PkgConfig::pcre2 PkgConfig::ucc PkgConfig::ucx PkgConfig::utf8proc
          PkgConfig::xxhash)
set_source_files_properties(io/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
set_source_files_properties(io/hash_avx512.cpp PROPERTIES COMPILE_OPTIONS -mavx512f)

# The only program that links Arrow. io/formats/parquet.cpp runs it.
set_property(SOURCE io/formats/parquet.cpp
  PROPERTY COMPILE_DEFINITIONS TROUPE_PARQUET_PROGRAM="${PROJECT_BINARY_DIR}/troupe-parquet")
if(NOT TROUPE_PACK)
  troupe_program(troupe-parquet "PkgConfig::parquet;nlohmann_json::nlohmann_json;fmt::fmt"
    io/parquet/main.cpp io/parquet/values.cpp)
  target_include_directories(troupe-parquet PRIVATE ${PROJECT_BINARY_DIR}/include/io)
  add_dependencies(troupe_io troupe-parquet)
endif()

troupe_layer(kernels PUBLIC troupe::io torch OpenMP::OpenMP_CXX PRIVATE hwy::hwy)
# The kernels gain nothing from the targets between SSE2, AVX2 and plain AVX-512, and each one is compiled in full.
target_compile_definitions(troupe_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

if(TROUPE_BACKEND STREQUAL cuda)
  include(cmake/cuda.cmake)
else()
  target_sources(troupe_kernels PRIVATE kernels/no_cuda/driver.cpp)
  # It links only with --wrap=main, and a linker may take any member of an archive for a template that it has.
  set_source_files_properties(kernels/gpu/check_main.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

troupe_layer(models PUBLIC troupe::kernels)
troupe_layer(engine PUBLIC troupe::models)
troupe_layer(actors PUBLIC troupe::engine PRIVATE caf::core caf::io)
set_property(SOURCE engine/cluster/invitation.cpp cli/main.cpp cli/doctor.cpp
  PROPERTY COMPILE_DEFINITIONS TROUPE_VERSION="${PROJECT_VERSION}")

add_library(troupe_cli OBJECT cli/main.cpp cli/commands.cpp cli/completion.cpp cli/doctor.cpp cli/eval.cpp
  cli/inference.cpp cli/run_folder.cpp cli/worker.cpp)
target_link_libraries(troupe_cli PUBLIC troupe::actors PRIVATE CLI11::CLI11)
troupe_options(troupe_cli)
troupe_program(troupe troupe_cli)

# The names that the installed package has too.
add_library(troupe::troupe ALIAS troupe_actors)
add_library(troupe_caf INTERFACE)
add_library(troupe::caf ALIAS troupe_caf)
target_link_libraries(troupe_caf INTERFACE troupe::troupe caf::core)
if(PROJECT_IS_TOP_LEVEL AND NOT TROUPE_PACK)
  include(cmake/install.cmake)
endif()

if(TROUPE_TESTS)
  foreach(name minimal asynchronous colocated custom tensors)
    troupe_program(example_${name} troupe::troupe examples/cpp/${name}.cpp)
  endforeach()
  troupe_program(example_autoscaler troupe::caf examples/cpp/autoscaler.cpp)
  troupe_program(bench_logprob_head troupe::kernels bench/logprob_head.cpp)
  troupe_program(bench_all_reduce troupe::engine bench/all_reduce.cpp)
  troupe_program(bench_activations troupe::engine bench/activations.cpp)
  troupe_program(bench_compute troupe::engine bench/compute.cpp)
  troupe_program(bench_gpu_head troupe::kernels bench/gpu_head.cpp)
  troupe_program(bench_simulated_cluster simulation bench/simulated_cluster.cpp)
  troupe_program(bench_coordinator "troupe::actors;caf::core" bench/coordinator.cpp)
  target_compile_definitions(bench_coordinator PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  enable_testing()
  add_subdirectory(tests)
endif()
