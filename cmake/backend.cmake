# The GPU path is ordinary C++ in the folders named gpu, which reaches CUDA through kernels/cuda. A CUDA build has
# both. A CPU build has the few lines of the no_gpu folders instead, and compiles the GPU path only for the tests'
# simulator.

file(GLOB gpu_sources CONFIGURE_DEPENDS kernels/gpu/*.cpp kernels/*/gpu/*.cpp models/gpu/*.cpp)
add_library(troupe_gpu OBJECT EXCLUDE_FROM_ALL ${gpu_sources})
target_include_directories(troupe_gpu PRIVATE
  ${PROJECT_BINARY_DIR}/include/models ${PROJECT_BINARY_DIR}/include/kernels)
target_link_libraries(troupe_gpu PRIVATE troupe::io)
troupe_use_headers(troupe_gpu tensors)
troupe_options(troupe_gpu)

if(TROUPE_BACKEND STREQUAL cuda)
  target_sources(troupe_kernels PRIVATE $<FILTER:$<TARGET_OBJECTS:troupe_gpu>,EXCLUDE,/models/gpu/>)
  target_sources(troupe_models PRIVATE $<FILTER:$<TARGET_OBJECTS:troupe_gpu>,INCLUDE,/models/gpu/>)
  include(cmake/cuda.cmake)
else()
  target_sources(troupe_kernels_tensors PRIVATE kernels/no_gpu/no_gpu.cpp)
  target_sources(troupe_models_tensors PRIVATE models/no_gpu/no_graphs.cpp)
endif()
