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
  PRIVATE CURL::libcurl PkgConfig::pcre2 PkgConfig::ucx PkgConfig::utf8proc PkgConfig::xxhash)

if(TROUPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
