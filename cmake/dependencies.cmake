# Finds every library that Troupe builds on, in CMAKE_PREFIX_PATH and CAF_ROOT.

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json 3.12 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(yaml-cpp 0.8 CONFIG REQUIRED)
find_package(CURL 7.87 REQUIRED)
# Only the headers of Asio and Beast are used.
find_path(BOOST_INCLUDE_DIR boost/beast/http.hpp REQUIRED)
include(${CMAKE_CURRENT_LIST_DIR}/iconv.cmake)
find_package(OpenSSL 1.1.1 REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(parquet REQUIRED IMPORTED_TARGET parquet>=21 arrow>=21)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(ucc REQUIRED IMPORTED_TARGET ucc>=1.5)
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

# LibTorch is 2.10 or later, from conda, from its own archive, or the folder `torch` of pip's PyTorch. Its CMake package
# is not used, since that needs a whole CUDA toolkit. Its headers get a folder of their own, which comes first and leaves
# out the other libraries that lie beside them.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)
set(torch_headers ${PROJECT_BINARY_DIR}/include/libtorch)
file(MAKE_DIRECTORY ${torch_headers})
foreach(folder ATen c10 torch)
  file(CREATE_LINK ${TORCH_INCLUDE_DIR}/${folder} ${torch_headers}/${folder} SYMBOLIC)
endforeach()

set(torch_parts torch_cpu c10)
if(TROUPE_BACKEND STREQUAL cuda)
  list(PREPEND torch_parts torch_cuda c10_cuda)
endif()
add_library(libtorch INTERFACE IMPORTED GLOBAL)
foreach(part ${torch_parts})
  find_library(TORCH_${part}_LIBRARY ${part} HINTS ${TORCH_INCLUDE_DIR}/../lib REQUIRED)
  # Nothing names a symbol of the library that registers the CUDA kernels.
  target_link_libraries(libtorch INTERFACE -Wl,--no-as-needed ${TORCH_${part}_LIBRARY})
endforeach()

# What all of Troupe is compiled with. It is the same for both back ends, so they share their cached objects.
add_library(troupe_common INTERFACE)
target_include_directories(troupe_common SYSTEM INTERFACE ${torch_headers} ${torch_headers}/torch/csrc/api/include)
target_link_libraries(troupe_common INTERFACE nlohmann_json::nlohmann_json fmt::fmt OpenMP::OpenMP_CXX Threads::Threads)
target_compile_features(troupe_common INTERFACE cxx_std_20)
