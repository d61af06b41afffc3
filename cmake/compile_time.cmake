# What keeps the build short: precompiled headers, and less optimization for code that takes no time to run.

# The sanitizers give each layer other options, which a precompiled header has to share.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT TROUPE_SANITIZE)
  set(troupe_precompiles ON)
  # GCC would otherwise collect its garbage, and so walk through the whole precompiled header, several times a file.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=786432>)
endif()
# With this, LibTorch's own headers include the operators that they use and not all of them.
add_compile_definitions(AT_PER_OPERATOR_HEADERS)

# Only the SIMD loops gain from -O3. The two -m options are part of -O2, and let a -O1 file use the same precompiled header.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O2>)
set(troupe_hot $<$<CONFIG:Release>:-O3>)
set(troupe_cold $<$<CONFIG:Release>:-O1>)
if(troupe_precompiles AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  list(APPEND troupe_cold -mvzeroupper -munroll-only-small-loops)
endif()

# troupe_precompile(<name> <libraries> <headers>) makes a precompiled header. It has only other libraries' headers, so no
# change to Troupe rebuilds it.
function(troupe_precompile name libraries)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
  add_library(headers_${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(headers_${name} PRIVATE troupe_common ${libraries})
  target_precompile_headers(headers_${name} PRIVATE ${ARGN})
  set_target_properties(headers_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

function(troupe_use_headers target name)
  if(troupe_precompiles)
    target_precompile_headers(${target} REUSE_FROM headers_${name})
  endif()
endfunction()

set(plain_headers algorithm array atomic charconv chrono cmath condition_variable deque filesystem fstream functional list
  map memory mutex numeric optional ranges set source_location span sstream thread unordered_map variant vector
  fmt/ranges.h nlohmann/json.hpp)
list(TRANSFORM plain_headers REPLACE ".+" "<\\0>")
troupe_precompile(plain "" ${plain_headers})
troupe_precompile(tensors "" ${plain_headers} <ATen/Parallel.h> <ATen/core/Tensor.h> <ATen/ops/empty.h> <ATen/ops/zeros.h>)
troupe_precompile(actors caf::core ${plain_headers} <caf/actor_system.hpp> <caf/actor_system_config.hpp>
  <caf/scoped_actor.hpp> <caf/send.hpp> <caf/stateful_actor.hpp> <caf/typed_event_based_actor.hpp>)
