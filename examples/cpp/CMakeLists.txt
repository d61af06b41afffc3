# A project of its own, against an installed Troupe: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(troupe_examples LANGUAGES CXX)

find_package(troupe REQUIRED)

foreach(name minimal asynchronous colocated curriculum custom autoscaler stage_actor tensors two_teachers)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE troupe::troupe)
endforeach()
target_link_libraries(example_autoscaler PRIVATE troupe::caf)
target_link_libraries(example_stage_actor PRIVATE troupe::caf)
