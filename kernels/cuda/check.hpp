#pragma once

#include <cuda_runtime_api.h>

#include <troupe/io/error.hpp>

namespace troupe::cuda {

inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  // This clears the error, or the next launch would report it again.
  std::ignore = cudaGetLastError();
  throw Error("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

}  // namespace troupe::cuda
