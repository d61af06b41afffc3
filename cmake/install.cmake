# What `cmake --install` puts under a prefix:
#
#   bin/                       troupe and troupe-parquet
#   include/troupe/            the public headers
#   lib/cmake/troupe/          the package, with the targets troupe::troupe and troupe::caf
#   lib/troupe/                Troupe's archives, and in lib/, include/ and etc/ all that they need beyond the system
#   share/                     the manual, the examples and the scripts for shells and Weights & Biases
#
# Nothing in it names the prefix, so it can be moved. The component `runtime` leaves out what only a compiler needs.

set(own lib/troupe)
install(PROGRAMS $<TARGET_FILE:troupe> $<TARGET_FILE:troupe-parquet> DESTINATION bin COMPONENT runtime)
install(PROGRAMS scripts/troupe-wandb.py DESTINATION bin RENAME troupe-wandb COMPONENT runtime)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/troupe COMPONENT runtime)
install(DIRECTORY docs examples DESTINATION share/troupe COMPONENT runtime
  PATTERN runs EXCLUDE PATTERN __pycache__ EXCLUDE)
install(CODE "
  set(ucx_modules [[${ucx_ucx_LIBDIR}/ucx]])
  set(ucc_modules [[${ucc_LIBDIR}/ucc]])
  set(torch_library [[${TORCH_c10_LIBRARY}]])
  set(cutlass_headers [[${CUTLASS_INCLUDE_DIR}]])
  set(flashinfer_headers [[${FLASHINFER_INCLUDE_DIR}]])
  set(cudnn_frontend_headers [[${CUDNN_FRONTEND_INCLUDE_DIR}]])
  set(caf_docs [[${CAF_INCLUDE_DIR}/../share/doc]])
  set(CMAKE_OBJDUMP [[${CMAKE_OBJDUMP}]])
  include([[${PROJECT_SOURCE_DIR}/cmake/bundle.cmake]])" COMPONENT runtime)

foreach(header actors/control actors/inspect actors/processes actors/role actors/tensor_link actors/topology
    actors/typed_roles engine/config/composition engine/config/json_setting engine/config/own_parts
    engine/config/run_config engine/config/sections/agent engine/config/sections/algorithm engine/config/sections/data engine/config/sections/model
    engine/config/sections/reward engine/config/sections/teacher engine/config/sections/tools
    engine/reward/reward_function engine/stages/stage_model engine/tools/tool engine/trajectory/group
    engine/trajectory/run_event engine/trajectory/source io/error io/formats/wire)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header}.hpp DESTINATION include/troupe/${folder} COMPONENT development)
endforeach()
foreach(layer actors engine models kernels io)
  install(FILES $<TARGET_FILE:troupe_${layer}> DESTINATION ${own} COMPONENT development)
endforeach()

# A user's loss or actor must be compiled with the same headers as Troupe was.
find_path(TROUPE_FMT_HEADERS fmt/format.h REQUIRED)
find_path(TROUPE_JSON_HEADERS nlohmann/json.hpp REQUIRED)
install(DIRECTORY ${TORCH_INCLUDE_DIR}/ATen/ DESTINATION ${own}/include/ATen COMPONENT development)
install(DIRECTORY ${TORCH_INCLUDE_DIR}/c10/ DESTINATION ${own}/include/c10 COMPONENT development)
install(DIRECTORY ${TORCH_INCLUDE_DIR}/torch/ DESTINATION ${own}/include/torch COMPONENT development)
install(DIRECTORY ${TROUPE_FMT_HEADERS}/fmt ${TROUPE_JSON_HEADERS}/nlohmann ${CAF_INCLUDE_DIR}/caf
  DESTINATION ${own}/include COMPONENT development)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/troupe-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/troupe-config.cmake ${PROJECT_BINARY_DIR}/troupe-config-version.cmake DESTINATION lib/cmake/troupe
  COMPONENT development)
