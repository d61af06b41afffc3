#include <mutex>
#include <shared_mutex>

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/ranges.h>

#include <troupe/kernels/cuda/check.hpp>
#include <troupe/kernels/cuda/cudnn.hpp>
#include <troupe/kernels/cuda/launch.hpp>
#include <troupe/kernels/cuda/nccl.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::cuda {
namespace {

using c10::cuda::CUDAGuard;

/// A capture holds this lock exclusively. Freeing memory waits for the whole device, which a capture does not survive;
/// and LibTorch's graphs share the state of its random numbers, so none can be replayed meanwhile.
std::shared_mutex& capturing() {
  static auto* mutex = new std::shared_mutex;
  return *mutex;
}

cudaStream_t stream_of(c10::Device device) { return c10::cuda::getCurrentCUDAStream(device.index()).stream(); }

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version / 10 % 100); }

class CudaGraph final : public gpu::Graph {
 public:
  /// The caller has the lock.
  CudaGraph(const std::function<void()>& work, const CudaGraph* sibling) {
    // In this mode other roles' threads go on calling CUDA.
    graph_->capture_begin(sibling != nullptr ? sibling->graph_->pool() : at::cuda::graph_pool_handle(),
                          cudaStreamCaptureModeThreadLocal);
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    // The stream has to leave its capture in any case, and the first failure is the cause.
    try {
      graph_->capture_end();
    } catch (...) {
      if (!failure) throw;
    }
    if (failure) std::rethrow_exception(failure);
  }

  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  ~CudaGraph() override {
    const std::scoped_lock lock(capturing());
    graph_.reset();
  }

  void replay() override {
    const std::shared_lock lock(capturing());
    graph_->replay();
  }

 private:
  std::unique_ptr<at::cuda::CUDAGraph> graph_ = std::make_unique<at::cuda::CUDAGraph>();
};

class CudaDriver final : public gpu::Driver {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }

  gpu::Inventory inventory() const override {
    int count = 0, version = 0;
    std::ignore = cudaDriverGetVersion(&version);
    gpu::Inventory found{.versions = fmt::format("CUDA {}, {}, cuDNN {}, NCCL {}", version_text(CUDART_VERSION),
                                                 version > 0 ? "driver for " + version_text(version) : "no driver",
                                                 cudnn_version(), nccl_version())};
    cudaError_t status = cudaGetDeviceCount(&count);
    for (int i = 0; status == cudaSuccess && i < count; ++i) {
      cudaDeviceProp gpu{};
      status = cudaGetDeviceProperties(&gpu, i);
      const std::span uuid(reinterpret_cast<const unsigned char*>(gpu.uuid.bytes), sizeof gpu.uuid.bytes);
      found.devices.push_back({gpu.name, fmt::format("{:02x}", fmt::join(uuid, "")), 10 * gpu.major + gpu.minor,
                               gpu.multiProcessorCount, static_cast<double>(gpu.totalGlobalMem) / (1 << 20)});
    }
    if (status == cudaSuccess) return found;
    std::ignore = cudaGetLastError();
    found.devices.clear();
    if (version == 0) {
      found.problem = "no NVIDIA driver was found (libcuda.so.1)";
    } else if (status == cudaErrorInsufficientDriver) {
      found.problem = fmt::format("the NVIDIA driver is for CUDA {}, and this build needs {}", version_text(version),
                                  version_text(CUDART_VERSION));
    } else {
      found.problem = fmt::format("CUDA says: {}", cudaGetErrorString(status));
    }
    return found;
  }

  /// It avoids LibTorch, which does nothing where the number is right already, as 0 is on a new thread.
  void make_current(c10::Device device) const override { check(cudaSetDevice(device.index()), "select a GPU"); }

  /// It avoids LibTorch's pool, which hands the same 32 streams out again and again.
  c10::Stream new_stream(c10::Device device, gpu::Priority priority) const override {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    const CUDAGuard on_device(device);
    cudaStream_t stream = nullptr;
    // A lower number goes first, and 0 is the default.
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority == gpu::Priority::urgent ? -1 : 0),
          "make a stream");
    return c10::cuda::getStreamFromExternal(stream, device.index());
  }

  void launch(c10::Device device, const simt::Kernel& kernel) const override {
    const CUDAGuard on_device(device);
    check(cuda::launch(kernel, stream_of(device)), "launch a kernel");
  }

  void launch(c10::Device device, const simt::HopperKernel& kernel) const override {
    const CUDAGuard on_device(device);
    check(cuda::launch(kernel, device.index(), gpu::info(device).multiprocessors, stream_of(device)),
          "launch the Hopper kernel");
  }

  void launch(c10::Device device, const simt::ChunkAttention& kernel) const override {
    const CUDAGuard on_device(device);
    check(cuda::launch(kernel, stream_of(device)), "launch FlashInfer");
  }

  void launch(c10::Device device, const gpu::RaggedAttention& call) const override {
    const CUDAGuard on_device(device);
    attend_with_cudnn(device, call);
  }

  void multiply(c10::Device device, const gpu::Gemm& gemm) const override {
    const CUDAGuard on_device(device);
    const auto op = [](const gpu::Gemm::Operand& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float alpha = 1, beta = gemm.accumulate ? 1 : 0;
    // LibTorch's handle is this thread's own, and comes set to the current stream, with a workspace for it.
    const cublasStatus_t status =
        cublasGemmEx(at::cuda::getCurrentCUDABlasHandle(), op(gemm.a), op(gemm.b), gemm.m, gemm.n, gemm.k, &alpha,
                     gemm.a.data, CUDA_R_16BF, gemm.a.stride, gemm.b.data, CUDA_R_16BF, gemm.b.stride, &beta, gemm.c,
                     CUDA_R_32F, gemm.c_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS) throw Error("cuBLAS could not multiply: {}", cublasGetStatusName(status));
  }

  std::unique_ptr<gpu::Graph> capture(c10::Device device, const std::function<void()>& work,
                                      const gpu::Graph* sibling) const override {
    const CUDAGuard on_device(device);
    const std::scoped_lock lock(capturing());
    return std::make_unique<CudaGraph>(work, static_cast<const CudaGraph*>(sibling));
  }

  std::shared_ptr<std::byte> allocate(c10::Device device, std::size_t bytes) const override {
    const CUDAGuard on_device(device);
    void* memory = nullptr;
    if (cudaMalloc(&memory, bytes) != cudaSuccess) {
      std::ignore = cudaGetLastError();
      release_cached(device);
      check(cudaMalloc(&memory, bytes), fmt::format("allocate {} MiB", bytes >> 20));
    }
    return {static_cast<std::byte*>(memory), undo_with(cudaFree, device)};
  }

  MemoryType memory_type() const override { return MemoryType::cuda; }

  std::shared_ptr<void> pin(c10::Device device, std::span<std::byte> pages) const override {
    const CUDAGuard on_device(device);
    check(cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterPortable),
          fmt::format("pin {} MiB of host memory", pages.size() >> 20));
    return {pages.data(), undo_with(cudaHostUnregister, device)};
  }

  gpu::DeviceMemory memory(c10::Device device) const override {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
    const auto mib = [](std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
    // The first of each is over both pools.
    return {mib(stats.reserved_bytes[0].current), mib(stats.allocated_bytes[0].peak)};
  }

  double free_mib(c10::Device device) const override {
    const CUDAGuard on_device(device);
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "ask for a GPU's free memory");
    return static_cast<double>(free) / (1 << 20);
  }

  void release_cached(c10::Device device) const override {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    const CUDAGuard on_device(device);
    const std::shared_lock lock(capturing());
    c10::cuda::CUDACachingAllocator::emptyCache();
    c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
  }

  std::string new_group_id() const override { return new_nccl_id(); }

  std::unique_ptr<gpu::Communicator> connect(c10::Device device, const std::string& id, int rank,
                                             int size) const override {
    return connect_nccl(device, id, rank, size);
  }

 private:
  /// It fails only on a device that has failed already, which its user reports.
  static std::function<void(void*)> undo_with(cudaError_t (*undo)(void*), c10::Device device) {
    return [=](void* memory) {
      const CUDAGuard on_device(device);
      const std::shared_lock lock(capturing());
      if (undo(memory) != cudaSuccess) std::ignore = cudaGetLastError();
    };
  }
};

}  // namespace
}  // namespace troupe::cuda

const troupe::gpu::Driver* troupe::gpu::driver() {
  static const auto* const instance = new cuda::CudaDriver;
  return instance;
}
