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

# troupe_layer(<folder> <arguments of target_link_libraries>)
#
# Each layer has an include folder that shows only its own headers, as <troupe/folder/...>. So a layer can include
# just the layers that it links, and an include that points upwards does not compile.
function(troupe_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  # A back end's files are added by name, and io/parquet is a program of its own.
  list(FILTER sources EXCLUDE REGEX "/(kernels/(no_)?cuda|io/parquet)/[^/]*$")
  if(DEFINED troupe_left_out)
    list(FILTER sources EXCLUDE REGEX "${troupe_left_out}")
  endif()
  set(includes ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${includes}/troupe)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${includes}/troupe/${folder} SYMBOLIC)
  troupe_embed(${folder} ${includes})
  add_library(troupe_${folder} STATIC ${sources})
  add_library(troupe::${folder} ALIAS troupe_${folder})
  target_include_directories(troupe_${folder} PUBLIC ${includes})
  target_link_libraries(troupe_${folder} ${ARGN})
  target_compile_features(troupe_${folder} PUBLIC cxx_std_20)
  troupe_options(troupe_${folder})
endfunction()

# troupe_program(<name> <the top layer that it uses> <sources>)
function(troupe_program name layer)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${layer})
  troupe_options(${name})
endfunction()
