#include <troupe/kernels/cuda/hopper_head.cuh>
#include <troupe/kernels/cuda/launch.hpp>

namespace troupe::cuda {
namespace {

/// TMA needs its descriptors, which are among the parameters, to stay in constant memory.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    hopper_head(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];
  Kernel()(params, shared);
}

template <class Finish>
cudaError_t launch_one(const Finish& finish, int device, int multiprocessors, cudaStream_t stream) {
  using Kernel = hopper::Kernel<Finish>;
  const auto arguments = hopper::arguments_of(finish, device, multiprocessors);
  if (!Kernel::can_implement(arguments) || Kernel::get_workspace_size(arguments) > 0) return cudaErrorInvalidValue;
  // This also makes the device's context current, which encoding the descriptors needs.
  const cudaError_t status =
      cudaFuncSetAttribute(hopper_head<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::SharedStorageSize);
  if (status != cudaSuccess) return status;
  const typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {Finish::Tile::cluster, 1, 1};
  const cudaLaunchConfig_t config{
      Kernel::get_grid_shape(params), Kernel::get_block_shape(), Kernel::SharedStorageSize, stream, &cluster, 1};
  return cudaLaunchKernelEx(&config, hopper_head<Kernel>, params);
}

}  // namespace

cudaError_t launch(const simt::HopperKernel& kernel, int device, int multiprocessors, cudaStream_t stream) {
  return std::visit([&](const auto& finish) { return launch_one(finish, device, multiprocessors, stream); },
                    kernel.any);
}

}  // namespace troupe::cuda
