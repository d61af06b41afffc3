# A layer is a top-level folder built as one library.

function(troupe_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${TROUPE_WERROR}>:-Werror>)
endfunction()

function(troupe_options target)
  troupe_warnings(${target})
  troupe_sanitize(${target})
endfunction()

# Writes each Python and CSS file of a layer as a string literal, for #include <embedded/NAME.inc>.
function(troupe_embed folder includes)
  file(GLOB_RECURSE scripts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.py ${PROJECT_SOURCE_DIR}/${folder}/*.css)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
  foreach(script ${scripts})
    cmake_path(GET script FILENAME name)
    file(READ ${script} text)
    file(CONFIGURE OUTPUT ${includes}/embedded/${name}.inc CONTENT "R\"python(@text@)python\"\n" @ONLY)
  endforeach()
endfunction()

# troupe_layer(<folder> HEADERS <precompiled header> [TENSORS <regex>] [COLD <regex>] LINKS <as in target_link_libraries>)
#
# Each layer has an include folder that shows only its own headers, as <troupe/folder/...>. So a layer can include
# just the layers that it links, and an include that points upwards does not compile.
#
# The files that TENSORS matches get LibTorch's precompiled header, and those that COLD matches less optimization. Both
# change only how long the build takes.
function(troupe_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADERS;TENSORS;COLD" LINKS)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  # A back end's files are added by cmake/backend.cmake, and io/parquet is a program of its own.
  list(FILTER sources EXCLUDE REGEX "/(cuda|gpu|no_gpu)/|^io/parquet/")
  set(includes ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${includes}/troupe)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${includes}/troupe/${folder} SYMBOLIC)
  troupe_embed(${folder} ${includes})

  if(arg_COLD)
    set(cold ${sources})
    list(FILTER cold INCLUDE REGEX ${arg_COLD})
    set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS "${troupe_cold}")
  endif()
  set(targets troupe_${folder})
  add_library(troupe_${folder} STATIC)
  add_library(troupe::${folder} ALIAS troupe_${folder})
  troupe_use_headers(troupe_${folder} ${arg_HEADERS})
  if(arg_TENSORS)
    set(with_tensors ${sources})
    list(FILTER with_tensors INCLUDE REGEX ${arg_TENSORS})
    list(FILTER sources EXCLUDE REGEX ${arg_TENSORS})
    add_library(troupe_${folder}_tensors OBJECT ${with_tensors})
    troupe_use_headers(troupe_${folder}_tensors tensors)
    list(APPEND sources $<TARGET_OBJECTS:troupe_${folder}_tensors>)
    list(APPEND targets troupe_${folder}_tensors)
  endif()
  target_sources(troupe_${folder} PRIVATE ${sources})
  foreach(target ${targets})
    target_include_directories(${target} PUBLIC ${includes})
    target_link_libraries(${target} ${arg_LINKS})
    troupe_options(${target})
  endforeach()
endfunction()

# troupe_program(<name> <the top layer that it uses> <sources>)
function(troupe_program name layer)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${layer})
  troupe_options(${name})
endfunction()
