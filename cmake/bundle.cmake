# Runs at install time. Copies the libraries that the programs load, but for the system's own, and points the programs
# at them. install.cmake sets its inputs. With TROUPE_FOR_WHEEL in the environment, the prefix is to be a package beside
# pip's `torch` and `nvidia`, whose libraries are then not copied.

set(prefix $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX})
set(bundle ${prefix}/lib/troupe/lib)
set(programs ${prefix}/bin/troupe ${prefix}/bin/troupe-parquet)
# The GPU's driver may lie anywhere, and must be that of the host where Troupe runs.
set(supplied "^(/usr)?/lib(64)?/|/libcuda[.]so|/libnvidia-")
set(search_path "$ORIGIN/../lib/troupe/lib")
if(DEFINED ENV{TROUPE_FOR_WHEEL})
  string(APPEND supplied "|/site-packages/(torch|nvidia)/|/libcudart[.]so")
  string(PREPEND search_path "$ORIGIN/../../torch/lib:$ORIGIN/../../nvidia/cu13/lib:"
    "$ORIGIN/../../nvidia/cudnn/lib:$ORIGIN/../../nvidia/nccl/lib:")
endif()

# Each library is copied under the one name that it is loaded by, since a wheel can hold no links.
function(carry folder)
  list(FILTER ARGN EXCLUDE REGEX "${supplied}")
  file(MAKE_DIRECTORY ${folder})
  foreach(library ${ARGN})
    cmake_path(GET library FILENAME name)
    file(REAL_PATH ${library} real)
    # A running program keeps the file that it has mapped.
    file(REMOVE ${folder}/${name})
    file(COPY_FILE ${real} ${folder}/${name})
  endforeach()
endfunction()

# These are opened by name, so no program lists them. LibTorch uses MKL with 32-bit indices and OpenMP, and compiles some
# of its CUDA kernels as it needs them. Collectives on a GPU go through NCCL, so UCC's modules for CUDA stay behind.
cmake_path(GET torch_library PARENT_PATH torch_folder)
file(GLOB opened ${torch_folder}/libmkl_*.so.*)
list(FILTER opened INCLUDE REGEX "libmkl_(core|def|mc3|avx|vml_|intel_lp64|gf_lp64|intel_thread|gnu_thread)")
file(GLOB compiler ${torch_folder}/libcaffe2_nvrtc.so ${torch_folder}/../../nvidia/cu13/lib/libnvrtc-builtins.so.*)
file(GLOB of_ucx ${ucx_modules}/libuc[mt]_*.so.0)
file(GLOB of_ucc ${ucc_modules}/libucc_*.so)
list(FILTER of_ucc EXCLUDE REGEX "(cuda|nccl)[.]so$")
# libibverbs finds its providers beside itself, once Troupe has named them.
file(GLOB providers ${ucx_modules}/../libibverbs/lib*-rdmav*.so)
list(APPEND opened ${providers})
carry(${bundle} ${opened} ${compiler})
carry(${bundle}/ucx ${of_ucx})
carry(${bundle}/ucc ${of_ucc})

# The loader knows best what it would load. A module whose library is missing, as without a GPU's driver, goes unused.
execute_process(COMMAND ldd ${programs} ${opened} ${compiler} ${of_ucx} ${of_ucc}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "=> /[^\n]+ \\(0x" needed "${listing}")
list(TRANSFORM needed REPLACE "^=> (.+) \\(0x$" "\\1")
list(FILTER needed EXCLUDE REGEX "/libuc[mt]_[^/]*$")
list(REMOVE_DUPLICATES needed)
# Where a module and a program find two libraries of one name, the program's is copied last.
list(REVERSE needed)
carry(${bundle} ${needed})

# The notices that go with them: those of the whole environment, as far as its solver has kept them.
set(licences ${CMAKE_INSTALL_PREFIX}/share/troupe/licences)
file(GLOB records ${ucx_modules}/../../conda-meta/*.json ${cutlass_headers}/../conda-meta/cutlass-*.json)
foreach(record ${records})
  file(STRINGS ${record} line REGEX "\"extracted_package_dir\":" LIMIT_COUNT 1)
  if(line MATCHES ": *\"([^\"]+/([^/\"]+))\"")
    if(EXISTS ${CMAKE_MATCH_1}/info/licenses)
      file(INSTALL ${CMAKE_MATCH_1}/info/licenses/ DESTINATION ${licences}/${CMAKE_MATCH_2} MESSAGE_NEVER)
    endif()
  endif()
endforeach()
function(carry_notice name pattern)
  file(GLOB notice ${pattern})
  if(notice)
    file(INSTALL ${notice} DESTINATION ${licences}/${name} MESSAGE_NEVER)
  endif()
endfunction()
carry_notice(flashinfer ${flashinfer_headers}/../../../flashinfer_python-*.dist-info/licenses/LICENSE)
carry_notice(cudnn-frontend ${cudnn_frontend_headers}/../nvidia_cudnn_frontend-*.dist-info/licenses/LICENSE.txt)
carry_notice(caf ${caf_docs}/libcaf-core*/copyright)
if(NOT DEFINED ENV{TROUPE_FOR_WHEEL})
  file(GLOB notices ${torch_folder}/../../torch-*.dist-info/licenses ${torch_folder}/../../nvidia_*.dist-info/licenses)
  foreach(notice ${notices})
    string(REGEX MATCH "([^/]+)[.]dist-info" package ${notice})
    file(INSTALL ${notice}/ DESTINATION ${licences}/${CMAKE_MATCH_1} MESSAGE_NEVER)
  endforeach()
endif()

execute_process(COMMAND ${prefix}/bin/troupe completion bash OUTPUT_VARIABLE script COMMAND_ERROR_IS_FATAL ANY)
file(WRITE ${prefix}/share/bash-completion/completions/troupe "${script}")

# UCX looks beside its own folder. docs/install.md says what this is for.
file(WRITE ${prefix}/lib/troupe/etc/ucx/ucx.conf "UCX_MEM_EVENTS=no\n")

foreach(program ${programs})
  file(RPATH_SET FILE ${program} NEW_RPATH ${search_path})
endforeach()

# For troupe-config.cmake.
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${prefix}/bin/troupe OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" linked "${listing}")
list(TRANSFORM linked REPLACE "NEEDED +" "")
list(FILTER linked EXCLUDE REGEX "^(ld-linux|libc\\.so)")
file(WRITE ${prefix}/lib/troupe/linked.txt "${linked}")

# A user's program asks for each library by the name inside it, and conda-forge's libgomp.so.1 is LLVM's libomp.so.
foreach(library ${linked})
  if(NOT DEFINED ENV{TROUPE_FOR_WHEEL} AND EXISTS ${bundle}/${library})
    execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${bundle}/${library} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "SONAME +([^\n]+)" soname "${listing}")
    if(soname AND NOT EXISTS ${bundle}/${CMAKE_MATCH_1})
      file(CREATE_LINK ${library} ${bundle}/${CMAKE_MATCH_1} SYMBOLIC)
    endif()
  endif()
endforeach()
