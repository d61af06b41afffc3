# Finds every library that Troupe builds on, in CMAKE_PREFIX_PATH and CAF_ROOT.

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Torch 2.10 REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL 1.1.1 REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(parquet REQUIRED IMPORTED_TARGET parquet>=21 arrow>=21)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(ucc REQUIRED IMPORTED_TARGET ucc)
pkg_check_modules(ucx REQUIRED IMPORTED_TARGET ucx>=1.20 ucx-ucs)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# CAF 0.17 ships no CMake package.
set(caf_hints ${CAF_ROOT} $ENV{CAF_ROOT})
find_path(CAF_INCLUDE_DIR caf/all.hpp HINTS ${caf_hints} PATH_SUFFIXES include REQUIRED)
foreach(part core io)
  find_library(CAF_${part}_LIBRARY caf_${part} HINTS ${caf_hints} PATH_SUFFIXES lib lib/x86_64-linux-gnu REQUIRED)
  add_library(caf::${part} SHARED IMPORTED)
  set_target_properties(caf::${part} PROPERTIES
    IMPORTED_LOCATION ${CAF_${part}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${CAF_INCLUDE_DIR})
endforeach()
