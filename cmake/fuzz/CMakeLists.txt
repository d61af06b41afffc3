# For scripts/fuzz: one program for each tests/fuzz/*.cpp. A project of its own, which compiles only the parsers.

cmake_minimum_required(VERSION 3.25)
project(troupe_fuzz LANGUAGES CXX)
get_filename_component(root ../.. ABSOLUTE)

# What the targets reach. The linker drops the functions that they do not, so what those call need not be here.
set(parsers
  io/bounded_read.cpp io/files.cpp io/glob.cpp io/host.cpp io/subprocess.cpp io/hash*.cpp io/formats/*.cpp io/text/*.cpp
  io/net/hub.cpp io/net/hub_cache.cpp
  models/families/*.cpp models/model_folder.cpp models/spec.cpp models/weight_files.cpp
  engine/config/derived.cpp engine/config/key*.cpp engine/config/peer_names.cpp engine/config/role_table.cpp engine/config/run_file.cpp
  engine/config/sections/*.cpp engine/import/*.cpp
  engine/sources/layout.cpp engine/sources/r*.cpp
  engine/reward/fraction.cpp engine/reward/ma*.cpp engine/reward/units.cpp engine/reward/numbers.cpp engine/reward/protocol.cpp
  engine/reward/rewards.cpp engine/tools/tool_calls.cpp io/calls/call.cpp
  engine/checkpoint/checkpoint_state.cpp engine/checkpoint/checksums.cpp engine/checkpoint/source_state.cpp
  engine/weights/manifest.cpp
  engine/gateway/anthropic.cpp engine/gateway/k*.cpp engine/gateway/openai_*.cpp engine/gateway/request*.cpp
  engine/episodes/episode.cpp engine/tools/dialogue.cpp engine/trajectory/tree.cpp
)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json 3.12 CONFIG REQUIRED)
include(${root}/cmake/iconv.cmake)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libraries REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc libxxhash yaml-cpp)
find_path(torch_headers ATen/ATen.h REQUIRED)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -gline-tables-only -fno-omit-frame-pointer -ffunction-sections -fdata-sections)
add_link_options(${sanitizers} -fuse-ld=lld LINKER:--gc-sections)
add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION _GLIBCXX_ASSERTIONS TROUPE_SOURCE_DIR="${root}")
set_property(SOURCE ${root}/io/formats/parquet.cpp PROPERTY COMPILE_DEFINITIONS TROUPE_PARQUET_PROGRAM="troupe-parquet")
set_source_files_properties(${root}/io/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
set_source_files_properties(${root}/io/hash_avx512.cpp PROPERTIES COMPILE_OPTIONS -mavx512f)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/troupe)
foreach(layer io kernels models engine)
  file(CREATE_LINK ${root}/${layer} ${PROJECT_BINARY_DIR}/include/troupe/${layer} SYMBOLIC)
endforeach()

list(TRANSFORM parsers PREPEND ${root}/)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${parsers} ${root}/tests/fuzz/support/*.cpp)
add_library(parsers STATIC ${sources})
target_include_directories(parsers PUBLIC ${PROJECT_BINARY_DIR}/include)
target_include_directories(parsers SYSTEM PUBLIC ${torch_headers})
target_link_libraries(parsers PUBLIC fmt::fmt nlohmann_json::nlohmann_json PkgConfig::libraries Iconv::Iconv)

file(GLOB targets CONFIGURE_DEPENDS ${root}/tests/fuzz/*.cpp)
foreach(source ${targets})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE parsers)
endforeach()
