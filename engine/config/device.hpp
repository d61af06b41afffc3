#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <troupe/engine/config/run_config.hpp>

/// These functions work out what model.device and the dtypes come to on this host. Each function that can refuse throws
/// InputError.
namespace troupe {

/// Fills in each `auto`, except the sampler's size on a GPU, which engine/memory/sizing.hpp works out. Refuses the
/// device `auto` where a build with CUDA sees a GPU that it cannot use: nobody wants that run on the CPU.
void choose_device(RunConfig& config);

/// This function and those below need a config that has been through choose_device().
inline bool uses_gpu(const RunConfig& config) { return config.model.device == "cuda"; }

/// Refuses a run that stays on this host unless there is a GPU for each trainer.
void require_devices(const RunConfig& config);

/// Refuses an open GPU that cannot do what kernels.use_tma asks, for a model of this width.
void require_kernels(const RunConfig& config, std::int64_t width, c10::Device device);

struct OpenDevice {
  c10::Device device = c10::kCPU;
  std::vector<std::string> warnings;
};

/// Checks the device of a Place's slot, makes it the calling thread's, and returns it. Slots beyond the GPUs share
/// them. The kernels of a thread that `decodes` are short and wait for each other, so they go before a trainer's.
OpenDevice open_device(const RunConfig& config, std::size_t slot, bool decodes = false);
/// Refuses a role that names a GPU which this host does not have.
void require_named_devices(const RunConfig& config, const RoleSpec& role);

c10::ScalarType trainer_type(const RunConfig& config);
c10::ScalarType sampler_type(const RunConfig& config);
/// Returns the type in which a sampler on a CPU keeps the matrices of a version.
c10::ScalarType packed_type(const RunConfig& config);

/// Returns a warning if the host has GPUs that the run leaves unused, and else an empty string.
std::string unused_gpus_warning(const RunConfig& config, const std::string& host, std::int64_t gpus);

}  // namespace troupe
