# Compiled and never linked, so that the build and the lint cover the targets. cmake/fuzz makes programs of them.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(fuzz_targets OBJECT ${sources})
target_link_libraries(fuzz_targets PRIVATE troupe::engine)
target_compile_definitions(fuzz_targets PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(fuzz_targets PRIVATE ${troupe_cold})
troupe_use_headers(fuzz_targets plain)
troupe_options(fuzz_targets)
