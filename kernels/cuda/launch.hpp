#pragma once

#include <cuda_runtime_api.h>

#include <troupe/kernels/gpu/simt/kernels.hpp>

/// nvcc compiles these functions, and sees nothing of LibTorch. Each launches on the current device.
namespace troupe::cuda {

cudaError_t launch(const simt::Kernel& kernel, cudaStream_t stream);

/// It needs compute capability 8.0.
cudaError_t launch(const simt::ChunkAttention& kernel, cudaStream_t stream);

/// It runs only on compute capability 9.0.
cudaError_t launch(const simt::HopperKernel& kernel, int device, int multiprocessors, cudaStream_t stream);

}  // namespace troupe::cuda
