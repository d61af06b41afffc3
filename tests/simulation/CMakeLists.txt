file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test.cpp$")
add_library(simulation STATIC ${sources})
target_link_libraries(simulation PUBLIC troupe::engine)
target_include_directories(simulation INTERFACE ${PROJECT_SOURCE_DIR}/tests)
troupe_use_headers(simulation plain)
troupe_options(simulation)

add_library(tests_of_simulation OBJECT simulation_test.cpp)
target_link_libraries(tests_of_simulation PUBLIC simulation Catch2::Catch2WithMain)
troupe_options(tests_of_simulation)
troupe_test_program(simulation tests_of_simulation)

# troupe_plant(<name> <file> <code> <wrong code> <what the simulation has to say>) runs the simulation with one bug.
# The changed copy of the file is linked first, and so takes the place of the library's.
function(troupe_plant name file code wrong expected)
  file(READ ${PROJECT_SOURCE_DIR}/${file} original)
  string(REPLACE "${code}" "${wrong}" planted "${original}")
  if(planted STREQUAL original)
    message(FATAL_ERROR "${file} no longer has the code that the bug ${name} is planted in")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name}.new "${planted}")
  file(COPY_FILE ${CMAKE_CURRENT_BINARY_DIR}/${name}.new ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp ONLY_IF_DIFFERENT)
  add_executable(planted_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(planted_${name} PRIVATE tests_of_simulation)
  troupe_use_headers(planted_${name} plain)
  set_target_properties(planted_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  # The test runs through a shell, since CTest would not look at the output of a crash.
  add_test(NAME "simulation: it catches the bug ${name}"
    COMMAND sh -c "\"$0\" 'a simulated job*'; true" $<TARGET_FILE:planted_${name}>)
  set_tests_properties("simulation: it catches the bug ${name}" PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}" ENVIRONMENT "UCX_NET_DEVICES=lo;CUDA_VISIBLE_DEVICES=-1" TIMEOUT 600)
endfunction()

troupe_plant(bound_off_by_one engine/schedule/versions.cpp
  "step - 1 - staleness_" "step - 2 - staleness_" "no token is staler than the bound|prompts in flight are bounded")
troupe_plant(lost_work_forgotten engine/schedule/pipeline.cpp
  "station->waiting.emplace(entry.start.task.step, index);" "" "a job makes progress")
# The reader either finds other bytes, or memory that the source has given back.
troupe_plant(bucket_reused_under_reader engine/weights/lender.cpp
  "held.lower_bound(open.finished)" "held.end()" "no bucket changes under a reader|SIGSEGV")
troupe_plant(version_withdrawn_before_saved engine/schedule/coordinator.cpp
  "if (saving_) std::ranges::copy" "if (false) std::ranges::copy" "a version stays on offer until it is saved")
