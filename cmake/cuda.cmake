# The sources that need CUDA, in targets of their own, so that they can be checked without the rest.

set(CMAKE_CUDA_STANDARD 20)
# Debian 12's CMake does not know this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 13.0 REQUIRED)
find_path(CUTLASS_INCLUDE_DIR cute/tensor.hpp REQUIRED)
find_path(FLASHINFER_INCLUDE_DIR flashinfer/attention/prefill.cuh REQUIRED)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
# pip's packages have these only under their versioned names.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 REQUIRED)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 REQUIRED)
find_library(CUBLAS_LIBRARY NAMES cublas libcublas.so.13 HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)

# troupe_nvcc(<target> <architectures>) for a target of .cu files. They see no LibTorch.
function(troupe_nvcc target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${ARGN}")
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/include/kernels)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xcompiler=-Wall,-Wno-psabi
    "$<$<BOOL:${TROUPE_WERROR}>:--Werror=all-warnings;-Xcompiler=-Werror>")
endfunction()

# With PTX for the oldest GPU that CUDA 13 has, which the driver compiles for any other.
add_library(troupe_simt OBJECT kernels/cuda/launch.cu)
troupe_nvcc(troupe_simt 75-virtual 80-real 90a-real)
add_library(troupe_hopper OBJECT kernels/cuda/hopper_head.cu)
troupe_nvcc(troupe_hopper 90a-real)
foreach(target troupe_simt troupe_hopper)
  target_compile_options(${target} PRIVATE -Xptxas=--warn-on-spills)
endforeach()
add_library(troupe_flashinfer OBJECT kernels/cuda/flashinfer.cu)
troupe_nvcc(troupe_flashinfer 80 90a-real)
# FlashInfer needs the CCCL that it comes with, which is newer than the toolkit's.
set(cccl ${FLASHINFER_INCLUDE_DIR}/../cccl)
target_include_directories(troupe_flashinfer PRIVATE ${cccl}/libcudacxx/include ${cccl}/cub ${cccl}/thrust)
target_include_directories(troupe_flashinfer SYSTEM PRIVATE ${FLASHINFER_INCLUDE_DIR})
target_compile_options(troupe_flashinfer PRIVATE --compress-mode=size)

add_library(troupe_driver OBJECT kernels/cuda/cudnn.cpp kernels/cuda/driver.cpp kernels/cuda/nccl.cpp)
target_include_directories(troupe_driver PRIVATE ${PROJECT_BINARY_DIR}/include/kernels)
target_include_directories(troupe_driver SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUBLAS_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR}
  ${CUDNN_FRONTEND_INCLUDE_DIR})
target_compile_definitions(troupe_driver PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_link_libraries(troupe_driver PRIVATE troupe::io CUDA::toolkit)
troupe_options(troupe_driver)

foreach(objects simt hopper flashinfer driver)
  target_sources(troupe_kernels PRIVATE $<TARGET_OBJECTS:troupe_${objects}>)
endforeach()
# Not libcuda, which the runtime opens if it is there. So the program starts without a driver.
target_link_libraries(troupe_kernels PRIVATE $<LINK_ONLY:CUDA::cudart> ${CUBLAS_LIBRARY} ${CUDNN_LIBRARY} ${NCCL_LIBRARY})
# See kernels/gpu/check_main.cpp.
target_link_options(troupe_kernels INTERFACE LINKER:--wrap=main)
