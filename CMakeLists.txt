cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX)

option(TROUPE_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(TROUPE_BACKEND cpu CACHE STRING "cpu or cuda")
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
  enable_language(CUDA)
elseif(NOT TROUPE_BACKEND STREQUAL cpu)
  message(FATAL_ERROR "TROUPE_BACKEND is ${TROUPE_BACKEND}, but must be cpu or cuda")
endif()

include(cmake/dependencies.cmake)
include(cmake/compile_time.cmake)
include(cmake/layers.cmake)
include(cmake/sanitizers.cmake)

troupe_layer(io HEADERS plain COLD "io/(calls/|formats/yaml|host|net/(http|hub|interfaces|tls))"
  LINKS PUBLIC troupe_common
        PRIVATE CURL::libcurl OpenSSL::SSL PkgConfig::pcre2 PkgConfig::ucc PkgConfig::ucx PkgConfig::utf8proc
                PkgConfig::xxhash Iconv::Iconv yaml-cpp::yaml-cpp)
target_include_directories(troupe_io SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
# io/net/ucx_gate.cpp stands in for some functions of UCX.
target_link_options(troupe_io INTERFACE LINKER:--export-dynamic-symbol=ucs_*)
set_source_files_properties(io/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;${troupe_hot}" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(io/hash_avx512.cpp
  PROPERTIES COMPILE_OPTIONS "-mavx512f;${troupe_hot}" SKIP_PRECOMPILE_HEADERS ON)

# The only program that links Arrow. io/formats/parquet.cpp runs it.
set_property(SOURCE io/formats/parquet.cpp
  PROPERTY COMPILE_DEFINITIONS TROUPE_PARQUET_PROGRAM="${PROJECT_BINARY_DIR}/troupe-parquet")
troupe_program(troupe-parquet "PkgConfig::parquet;PkgConfig::utf8proc;Iconv::Iconv;nlohmann_json::nlohmann_json;fmt::fmt"
  io/parquet/main.cpp io/parquet/csv.cpp io/parquet/values.cpp
  io/bounded_read.cpp io/files.cpp io/formats/text_reader.cpp io/text/utf8.cpp)
target_include_directories(troupe-parquet PRIVATE ${PROJECT_BINARY_DIR}/include/io)
add_dependencies(troupe_io troupe-parquet)

troupe_layer(kernels HEADERS plain TENSORS "^kernels/((attention|delta_rule|experts|head|matmul|pointwise|sampling)/)?[^/]+$"
  LINKS PUBLIC troupe::io libtorch PRIVATE hwy::hwy)
# The kernels gain nothing from the targets between SSE2, AVX2 and plain AVX-512, and each one is compiled in full.
target_compile_definitions(troupe_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")
target_compile_options(troupe_kernels PRIVATE ${troupe_hot})

troupe_layer(models HEADERS plain TENSORS "/(cache|heads|modules)/|/(adapters|decoder|expert_adapters|forest_pass|over_ranks|parameters|pass|recording|rope|split_sequences|weights)[.]"
  COLD "/families/|/model_folder[.]" LINKS PUBLIC troupe::kernels)
include(cmake/backend.cmake)

troupe_layer(engine HEADERS plain
  TENSORS "train/[^a]|/(checkpoint_(draft|export)|batch_balancer|estimate|inference|packer|recorder|sampler.*|scoring_model|serving|sink|start)[.]"
  COLD "engine/(checkpoint|cluster|config|gateway|import|inference|memory|monitor|plan|report|stages|tools)/" LINKS PUBLIC troupe::models)
add_custom_target(engine_order COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/engine_order.cmake)
add_dependencies(troupe_engine engine_order)
troupe_layer(actors HEADERS actors COLD . LINKS PUBLIC troupe::engine PRIVATE caf::core caf::io)
set_property(SOURCE engine/cluster/invitation.cpp engine/cluster/meeting.cpp cli/main.cpp cli/doctor.cpp
  PROPERTY COMPILE_DEFINITIONS TROUPE_VERSION="${PROJECT_VERSION}")

add_library(troupe_cli OBJECT cli/main.cpp cli/commands.cpp cli/completion.cpp cli/doctor.cpp cli/eval.cpp
  cli/import.cpp cli/inference.cpp cli/run_folder.cpp cli/serve.cpp cli/worker.cpp)
target_link_libraries(troupe_cli PUBLIC troupe::actors PRIVATE CLI11::CLI11)
target_compile_options(troupe_cli PRIVATE ${troupe_cold})
troupe_use_headers(troupe_cli plain)
troupe_options(troupe_cli)
troupe_program(troupe troupe_cli)

# The names that the installed package has too.
add_library(troupe::troupe ALIAS troupe_actors)
add_library(troupe_caf INTERFACE)
add_library(troupe::caf ALIAS troupe_caf)
target_link_libraries(troupe_caf INTERFACE troupe::troupe caf::core)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(TROUPE_TESTS)
  foreach(name minimal asynchronous colocated curriculum custom tensors two_teachers)
    troupe_program(example_${name} troupe::troupe examples/cpp/${name}.cpp)
  endforeach()
  foreach(name autoscaler stage_actor)
    troupe_program(example_${name} troupe::caf examples/cpp/${name}.cpp)
    troupe_use_headers(example_${name} actors)
  endforeach()
  troupe_program(bench_logprob_head troupe::kernels bench/logprob_head.cpp)
  troupe_program(bench_all_reduce troupe::engine bench/all_reduce.cpp)
  troupe_program(bench_activations troupe::engine bench/activations.cpp)
  troupe_program(bench_compute troupe::engine bench/compute.cpp)
  foreach(name logprob_head all_reduce activations compute)
    troupe_use_headers(bench_${name} tensors)
  endforeach()
  add_library(bench_openblas MODULE bench/openblas.cpp)
  troupe_warnings(bench_openblas)
  troupe_program(bench_simulated_cluster simulation bench/simulated_cluster.cpp)
  troupe_program(bench_coordinator "troupe::actors;caf::core" bench/coordinator.cpp)
  target_compile_definitions(bench_coordinator PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_compile_options(bench_coordinator PRIVATE ${troupe_cold})
  troupe_use_headers(bench_coordinator actors)

  # The tests link these objects with the simulator too.
  file(GLOB sources CONFIGURE_DEPENDS bench/gpu/*.cpp)
  add_library(gpu_benchmarks OBJECT ${sources})
  target_link_libraries(gpu_benchmarks PUBLIC troupe::engine)
  troupe_use_headers(gpu_benchmarks tensors)
  troupe_options(gpu_benchmarks)
  troupe_program(bench_gpu gpu_benchmarks)
  enable_testing()
  add_subdirectory(tests)
endif()
