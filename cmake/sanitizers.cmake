# For TROUPE_SANITIZE, which the presets set. Every program gets that sanitizer's file of tests/sanitizers.

function(troupe_sanitize target)
  # ThreadSanitizer is for the code that schedules and transfers, and would slow the kernels down many times.
  if(NOT TROUPE_SANITIZE OR (TROUPE_SANITIZE STREQUAL thread AND target MATCHES "kernels|models|troupe_gpu"))
    return()
  endif()
  # GCC's warnings are not reliable on instrumented code. The ordinary build has them.
  target_compile_options(${target} PRIVATE
    -fsanitize=${TROUPE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -g1 -w)
endfunction()

if(TROUPE_TESTS)
  # Compiled in any build, so that they are linted.
  add_library(hooks_address OBJECT tests/sanitizers/address.cpp)
  add_library(hooks_thread OBJECT tests/sanitizers/thread.cpp)
  target_link_libraries(hooks_thread PRIVATE caf::core)
  troupe_warnings(hooks_address)
  troupe_warnings(hooks_thread)
endif()

if(TROUPE_SANITIZE)
  add_link_options(-fsanitize=${TROUPE_SANITIZE})
  if(TROUPE_SANITIZE STREQUAL thread)
    link_libraries($<TARGET_OBJECTS:hooks_thread> caf::core)
  else()
    link_libraries($<TARGET_OBJECTS:hooks_address>)
  endif()
endif()
