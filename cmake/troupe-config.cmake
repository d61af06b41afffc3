# find_package(troupe) gives troupe::troupe, with the headers of ATen, fmt and nlohmann, and troupe::caf for a program with
# actors of its own. Both use the libraries that were installed with Troupe.

if(TARGET troupe::troupe)
  return()
endif()

function(troupe_import)
  get_filename_component(prefix ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.. ABSOLUTE)
  set(own ${prefix}/lib/troupe)
  set(libraries actors engine models kernels io)
  list(TRANSFORM libraries REPLACE ".+" "${own}/libtroupe_\\0.a")
  file(READ ${own}/linked.txt linked)
  list(TRANSFORM linked PREPEND "-l:")

  add_library(troupe::troupe INTERFACE IMPORTED)
  target_compile_features(troupe::troupe INTERFACE cxx_std_20)
  target_include_directories(troupe::troupe INTERFACE ${prefix}/include ${own}/include
    ${own}/include/torch/csrc/api/include)
  target_link_directories(troupe::troupe INTERFACE ${own}/lib)
  # Nothing names a symbol of the libraries that register LibTorch's kernels. RPATH also serves what those load.
  target_link_libraries(troupe::troupe INTERFACE ${libraries} -Wl,--push-state,--no-as-needed ${linked} -Wl,--pop-state)
  target_link_options(troupe::troupe INTERFACE LINKER:--disable-new-dtags LINKER:-rpath,${own}/lib
    LINKER:--export-dynamic-symbol=ucs_*)
  if(linked MATCHES libcudart)
    # A job starts the program again to check the GPU's kernels, and that must not reach its main().
    target_link_options(troupe::troupe INTERFACE LINKER:--wrap=main)
  endif()

  add_library(troupe::caf INTERFACE IMPORTED)
  target_link_libraries(troupe::caf INTERFACE troupe::troupe)
endfunction()

troupe_import()
