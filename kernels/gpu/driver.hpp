#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <c10/core/Stream.h>

#include <troupe/io/memory.hpp>
#include <troupe/io/net/collectives.hpp>

namespace troupe::simt {
struct Kernel;
struct HopperKernel;
struct ChunkAttention;
}  // namespace troupe::simt

/// This is all that the GPU path needs of CUDA beyond LibTorch. The rest of it is ordinary C++, which the tests also
/// run on a simulated device.
namespace troupe::gpu {

struct RaggedAttention;

struct DeviceInfo {
  std::string name, uuid;
  /// `capability` is 90 for compute capability 9.0.
  int capability = 0, multiprocessors = 0;
  double memory_mib = 0;

  bool has_bfloat16() const { return capability >= 80; }
};

struct Inventory {
  std::vector<DeviceInfo> devices;
  /// It says why there are no devices.
  std::string problem;
  /// It names the versions of the driver and the libraries.
  std::string versions;
};

/// The blocks of an urgent stream's kernels start before any that other streams of the process have waiting.
enum class Priority : std::uint8_t { usual, urgent };

/// The product c (+)= op(a) * op(b) as BLAS takes it, in column-major order: bfloat16 factors, and float32 sums.
struct Gemm {
  struct Operand {
    const void* data;
    int stride;
    bool transposed;
  };

  int m, n, k;
  Operand a, b;
  float* c;
  int c_stride;
  bool accumulate;
};

/// Recorded work, with the addresses that it used.
class Graph {
 public:
  virtual ~Graph() = default;
  /// Runs the work on the current stream.
  virtual void replay() = 0;
};

/// One rank's end of a group. No call blocks on a peer, and destroying it aborts what is still running.
class Communicator {
 public:
  enum class Kind : std::uint8_t { sum, narrow_sum, scattered_sum, gather };

  virtual ~Communicator() = default;
  /// Starts one operation over all the buffers, each in place as Collectives describes it. It must be ready().
  virtual void start(Kind kind, std::span<const std::span<std::byte>> buffers, c10::Stream stream) = 0;
  virtual void start(const Exchange& exchange, c10::Stream stream) = 0;
  /// Whether it has connected, and the last operation is on its stream. Throws PeerError once the group has failed.
  virtual bool ready() = 0;
};

struct DeviceMemory {
  /// It counts tensors, and the freed blocks that LibTorch keeps for them.
  double now_mib = 0;
  /// It is the peak of tensors alone since the last call of release_cached().
  double peak_tensors_mib = 0;
};

/// Work goes to the calling thread's current stream of `device`. Failures throw.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual c10::DeviceType type() const = 0;
  /// Lists the GPUs. It makes no context, so a process that only asks takes no memory on any GPU.
  virtual Inventory inventory() const = 0;
  /// Gives the calling thread the device's context. UCX looks for one, and LibTorch would make one on GPU 0.
  virtual void make_current(c10::Device device) const = 0;
  /// Returns a stream that lasts as long as the process, and that nothing else is ever given.
  virtual c10::Stream new_stream(c10::Device device, Priority priority) const = 0;

  virtual void launch(c10::Device device, const simt::Kernel& kernel) const = 0;
  virtual void launch(c10::Device device, const simt::HopperKernel& kernel) const = 0;
  virtual void launch(c10::Device device, const simt::ChunkAttention& kernel) const = 0;
  virtual void launch(c10::Device device, const RaggedAttention& call) const = 0;
  virtual void multiply(c10::Device device, const Gemm& gemm) const = 0;
  /// Records `work`, which must not wait for the device, without running it. A graph shares the memory of its
  /// temporaries with its `sibling`, if it has one.
  virtual std::unique_ptr<Graph> capture(c10::Device device, const std::function<void()>& work,
                                         const Graph* sibling) const = 0;

  /// Allocates outside LibTorch's cache, since other processes map an allocation whole.
  virtual std::shared_ptr<std::byte> allocate(c10::Device device, std::size_t bytes) const = 0;
  /// Returns how UCX sees the device's memory.
  virtual MemoryType memory_type() const = 0;
  /// Locks host pages for as long as the result lives, so that copies with them are asynchronous.
  virtual std::shared_ptr<void> pin(c10::Device device, std::span<std::byte> pages) const = 0;
  virtual DeviceMemory memory(c10::Device device) const = 0;
  /// Returns the memory that no process has taken.
  virtual double free_mib(c10::Device device) const = 0;
  /// Frees LibTorch's cached blocks. LibTorch does that on all GPUs of the process, and waits for each.
  virtual void release_cached(c10::Device device) const = 0;

  /// Returns an id that all ranks of a group connect with.
  virtual std::string new_group_id() const = 0;
  virtual std::unique_ptr<Communicator> connect(c10::Device device, const std::string& id, int rank,
                                                int size) const = 0;
};

/// Returns null in a build without CUDA. CMake picks the file that defines it.
const Driver* driver();

}  // namespace troupe::gpu
