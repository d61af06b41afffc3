# For scripts/gpu-check: the targets of dependencies.cmake, from a pip-installed PyTorch in TROUPE_TORCH and the files of
# scripts/gpu-pack in TROUPE_PACK.

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# What needs a library that is not packed, or no GPU test uses. The linker drops the functions that refer to it.
set(troupe_left_out
  "/io/(net/(http|hub|tls)|text/(jinja|chat))|/engine/(cluster|data|memory|monitor|report|reward|tools)/|/engine/run/(check|held|inf|plan|reward|run)")
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffunction-sections>)
# GCC 12 warns about its own AVX-512 header.
set_source_files_properties(io/hash_avx512.cpp PROPERTIES COMPILE_FLAGS -w)
add_link_options(LINKER:--gc-sections LINKER:--disable-new-dtags)
include_directories(SYSTEM ${TROUPE_PACK}/include)

function(troupe_packed target)
  list(TRANSFORM ARGN REPLACE ".+" "${TROUPE_PACK}/lib/lib\\0.so")
  add_library(${target} INTERFACE IMPORTED)
  target_link_libraries(${target} INTERFACE ${ARGN})
endfunction()

foreach(unused caf::core caf::io CLI11::CLI11 CURL::libcurl OpenSSL::SSL)
  troupe_packed(${unused})
endforeach()
troupe_packed(nlohmann_json::nlohmann_json)
troupe_packed(fmt::fmt)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
# With the C++ library that they were built for, which may be newer than this host's.
troupe_packed(Catch2::Catch2WithMain Catch2Main Catch2 stdc++)
troupe_packed(hwy::hwy hwy stdc++)
troupe_packed(PkgConfig::pcre2 pcre2-8)
troupe_packed(PkgConfig::ucc ucc)
troupe_packed(PkgConfig::ucx ucp uct ucs ucm)
troupe_packed(PkgConfig::utf8proc utf8proc)
troupe_packed(PkgConfig::xxhash xxhash)

# Nothing names a symbol of the libraries that register LibTorch's kernels.
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE ${TROUPE_TORCH}/include ${TROUPE_TORCH}/include/torch/csrc/api/include)
foreach(part torch_cuda torch_cpu c10_cuda c10)
  target_link_libraries(torch INTERFACE -Wl,--no-as-needed ${TROUPE_TORCH}/lib/lib${part}.so)
endforeach()

# The CUDA libraries that PyTorch brings come before the toolkit's.
cmake_path(GET TROUPE_TORCH PARENT_PATH site_packages)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH ${TROUPE_PACK}/lib ${TROUPE_TORCH}/lib ${site_packages}/nvidia/cu13/lib
  ${site_packages}/nvidia/nccl/lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
list(PREPEND CMAKE_PREFIX_PATH ${TROUPE_PACK} ${site_packages}/nvidia/nccl)
