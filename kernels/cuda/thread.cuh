#pragma once

#include <cstdint>

namespace troupe::cuda {

/// The thread that gpu/simt's kernels run on.
struct Thread {
  int index;
  std::int64_t block;

  __device__ __forceinline__ void sync() const { __syncthreads(); }

  __device__ __forceinline__ std::uint32_t add(std::uint32_t& shared, std::uint32_t value) const {
    return atomicAdd(&shared, value);
  }

  template <class T>
  __device__ __forceinline__ T exchange(T value, int mask) const {
    return __shfl_xor_sync(0xffffffffU, value, mask);
  }
};

}  // namespace troupe::cuda
