#pragma once

#include <array>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

/// These checks decide which kernels may run on a GPU. Each is compared with its twin in a child process, which a fault
/// or a hang ends without harm to the run. The child is the running program itself.
namespace troupe::gpu {

/// Each comment says what takes the place of a kernel that has failed.
enum class Op : std::uint8_t {
  rms_norm,         ///< ATen's ops do.
  swiglu,           ///< ATen's ops do.
  rope,             ///< ATen's ops do.
  matmul,           ///< Products in float32 do.
  grouped_matmul,   ///< Each expert gets a product of its own, and decoding has no graphs.
  flash_attention,  ///< Attention goes a sequence at a time, with its scores in memory.
  cudnn_attention,  ///< Flash attention does.
  paged_attention,  ///< Attention goes a row at a time, which is very slow.
  flashinfer,       ///< Troupe's paged kernel does.
  delta_rule,       ///< The rule goes a token at a time, which is very slow.
  sliced_head,      ///< ATen's ops do.
  hopper_head,      ///< `sliced_head` does.
  sampling,         ///< The CPU's sampler does, and decoding has no graphs.
  checksum,         ///< Buckets lie in host memory. The check covers the casts into buckets too.
  graphs,           ///< Each kernel is launched by itself.
};

inline constexpr auto op_names = std::to_array<std::string_view>(
    {"rms_norm", "swiglu", "rope", "matmul", "grouped_matmul", "flash_attention", "cudnn_attention", "paged_attention",
     "flashinfer", "delta_rule", "sliced_head", "hopper_head", "sampling", "checksum", "graphs"});
inline constexpr std::size_t op_count = op_names.size();

struct Verdict {
  enum class Kind : std::uint8_t { passed, failed, unsupported };

  Kind kind = Kind::failed;
  std::string why;
};

/// The verdicts are indexed by Op.
using Verdicts = std::array<Verdict, op_count>;

struct CheckOptions {
  /// Whether the checks run again, whatever is cached.
  bool afresh = false;
  /// Each kernel has this long, and so has the child to start.
  double seconds = 120;
};

/// Returns the verdicts, which are cached for this GPU, driver and program. Throws InputError if nothing runs on the
/// device.
Verdicts check_kernels(c10::Device device, const CheckOptions& options = {});

/// Runs the check itself, in this process. Throws if the kernel is wrong.
void compare_with_twin(Op op, c10::Device device);

/// Returns why another process cannot read this GPU's memory through UCX, or an empty string if it can.
/// `network_devices` are as in ucx::Context. The answer is not cached, since it depends on the container and on UCX's
/// settings.
std::string why_not_shared(c10::Device device, const std::string& network_devices);

}  // namespace troupe::gpu
