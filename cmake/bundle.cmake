# Runs at install time. Copies the libraries that the programs load, but for the system's own, and points the programs
# at them. Takes `plugins`, the folders of UCX's and UCC's modules, `mkl_folder` and `caf_docs`.

set(prefix $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX})
set(bundle ${CMAKE_INSTALL_PREFIX}/lib/troupe/lib)
set(programs ${prefix}/bin/troupe ${prefix}/bin/troupe-parquet)
set(system "^(/usr)?/lib(64)?/")

# These are opened by name, so no program lists them. LibTorch uses MKL with 32-bit indices and OpenMP.
file(GLOB opened ${mkl_folder}/libmkl_*.so.*)
list(FILTER opened INCLUDE REGEX "libmkl_(core|def|mc3|avx|vml_|intel_lp64|gf_lp64|intel_thread|gnu_thread)")
list(FILTER opened EXCLUDE REGEX "${system}")
if(opened)
  file(INSTALL ${opened} DESTINATION ${bundle} FOLLOW_SYMLINK_CHAIN USE_SOURCE_PERMISSIONS MESSAGE_NEVER)
endif()
list(FILTER plugins EXCLUDE REGEX "${system}")
foreach(folder ${plugins})
  file(INSTALL ${folder} DESTINATION ${bundle} USE_SOURCE_PERMISSIONS MESSAGE_NEVER)
  file(GLOB modules ${folder}/*.so)
  list(APPEND opened ${modules})
endforeach()

# The loader knows best what it would load. A module whose library is missing, as without a GPU's driver, goes unused.
execute_process(COMMAND ldd ${programs} ${opened} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "=> /[^\n]+ \\(0x" needed "${listing}")
list(TRANSFORM needed REPLACE "^=> (.+) \\(0x$" "\\1")
list(FILTER needed EXCLUDE REGEX "${system}")
list(REMOVE_DUPLICATES needed)
foreach(library ${needed})
  cmake_path(GET library FILENAME name)
  cmake_path(GET library PARENT_PATH folder)
  file(REAL_PATH ${folder} folder)
  if(NOT folder MATCHES "/uc[xc]$")
    file(INSTALL ${folder}/${name} DESTINATION ${bundle} FOLLOW_SYMLINK_CHAIN USE_SOURCE_PERMISSIONS MESSAGE_NEVER)
  endif()
endforeach()

# The notices that go with them: those of the whole environment, as far as its solver has kept them.
set(licences ${CMAKE_INSTALL_PREFIX}/share/troupe/licences)
file(GLOB records ${mkl_folder}/../conda-meta/*.json)
foreach(record ${records})
  file(STRINGS ${record} line REGEX "\"extracted_package_dir\":" LIMIT_COUNT 1)
  if(line MATCHES ": *\"([^\"]+/([^/\"]+))\"")
    if(EXISTS ${CMAKE_MATCH_1}/info/licenses)
      file(INSTALL ${CMAKE_MATCH_1}/info/licenses/ DESTINATION ${licences}/${CMAKE_MATCH_2} MESSAGE_NEVER)
    endif()
  endif()
endforeach()
file(GLOB notice ${caf_docs}/libcaf-core*/copyright)
file(INSTALL ${notice} DESTINATION ${licences}/caf MESSAGE_NEVER)

# UCX looks beside its own folder. docs/building.md says what this is for.
file(WRITE ${prefix}/lib/troupe/etc/ucx/ucx.conf "UCX_MEM_EVENTS=no\n")

foreach(program ${programs})
  file(RPATH_SET FILE ${program} NEW_RPATH "$ORIGIN/../lib/troupe/lib")
endforeach()

# For troupe-config.cmake.
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${prefix}/bin/troupe OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" linked "${listing}")
list(TRANSFORM linked REPLACE "NEEDED +" "")
list(FILTER linked EXCLUDE REGEX "^(ld-linux|libc\\.so)")
file(WRITE ${prefix}/lib/troupe/linked.txt "${linked}")

execute_process(COMMAND ${prefix}/bin/troupe completion bash OUTPUT_VARIABLE script COMMAND_ERROR_IS_FATAL ANY)
file(WRITE ${prefix}/share/bash-completion/completions/troupe "${script}")
