#pragma once

#include <array>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

/// These checks decide which kernels may run on a GPU. Each is compared with its twin in a child process, which a fault
/// or a hang ends without harm to the run. The child is the running program itself.
namespace troupe::gpu {

/// A run goes on without a kernel that fails its check.
enum class Op : std::uint8_t {
  rms_norm,         ///< Without it, ATen's ops compute the norm.
  swiglu,           ///< Without it, ATen's ops compute the activation.
  rope,             ///< Without it, ATen's ops rotate the heads.
  matmul,           ///< Without it, products are computed in float32.
  grouped_matmul,   ///< Without it, each expert gets a product of its own, and decoding has no graphs.
  flash_attention,  ///< Without it, attention goes a sequence at a time, with its scores in memory.
  cudnn_attention,  ///< Without it, flash attention is used.
  paged_attention,  ///< Without it, attention goes a row at a time, which is very slow.
  flashinfer,       ///< Without it, `paged_attention` is used.
  delta_rule,       ///< Without it, the rule goes a token at a time, which is very slow.
  sliced_head,      ///< Without it, ATen's ops compute the head.
  hopper_head,      ///< Without it, `sliced_head` is used.
  sampling,         ///< Without it, the CPU draws the tokens, and decoding has no graphs.
  checksum,         ///< Without it, buckets lie in host memory. The check covers the casts into buckets too.
  graphs,           ///< Without them, each kernel is launched by itself.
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
