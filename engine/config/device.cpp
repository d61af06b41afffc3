#include <algorithm>

#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe {
namespace {

constexpr std::int64_t cpu_sequences = 64;
constexpr double cpu_cache_mib = 2048;

std::size_t count_gpus() {
  const gpu::Inventory& found = gpu::inventory();
  if (!found.devices.empty()) return found.devices.size();
  throw InputError("the device is to be cuda, but {} has no GPU that Troupe can use: {}. Mend that, or ask for cpu",
                   host_name(), found.problem);
}

}  // namespace

void choose_device(RunConfig& config) {
  if (config.model.device == "auto") {
    const gpu::Inventory& found = gpu::inventory();
    if (gpu::driver() != nullptr && found.devices.empty() && visible_gpus() > 0) {
      throw InputError(
          "{} has a GPU that Troupe cannot use: {}. Mend that, or ask for the CPU with model.device or --device",
          host_name(), found.problem);
    }
    config.model.device = found.devices.empty() ? "cpu" : "cuda";
  }
  if (config.model.dtype == "auto") {
    // A host without a GPU plans for the hosts of a cluster, and takes their GPUs to have bfloat16.
    const bool narrow =
        uses_gpu(config) && std::ranges::all_of(gpu::inventory().devices, &gpu::DeviceInfo::has_bfloat16);
    config.model.dtype = narrow ? "bfloat16" : "float32";
  }
  if (config.rollout.dtype == "auto") config.rollout.dtype = config.model.dtype;
  if (!uses_gpu(config)) {
    if (config.rollout.max_sequences == 0) config.rollout.max_sequences = cpu_sequences;
    if (config.rollout.kv_cache_mib == 0) {
      config.rollout.kv_cache_mib = cpu_cache_mib;
      config.rollout.has_default_cache = true;
    }
  }
  if (uses_gpu(config) && config.rollout.quantization != "none") {
    throw InputError("{}: rollout.quantization is {}, which only a CPU has. Set it to none, or model.device to cpu",
                     config.source, config.rollout.quantization);
  }
}

void require_devices(const RunConfig& config) {
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.location.hosts.empty()) require_named_devices(config, role);
  }
  const RoleTable roles(config);
  if (const RoleSpec* split = roles.first(RoleKind::follower);
      split != nullptr && uses_gpu(config) && split->location.hosts.empty()) {
    const std::size_t gpus = split->location.devices.empty() ? count_gpus() : split->location.devices.size();
    if (std::cmp_greater(config.rollout.tensor_parallel, gpus)) {
      throw InputError(
          "{}: rollout.tensor_parallel is {}, and each rank needs its own GPU, but the samplers have {} on {}. Lower "
          "it",
          config.source, config.rollout.tensor_parallel, gpus, host_name());
    }
  }
  if (!roles.at(trainer_role).location.hosts.empty()) return;
  if (!uses_gpu(config) || std::cmp_less_equal(config.trainer.ranks, count_gpus())) return;
  throw InputError("{}: trainer.ranks is {}, and each needs its own GPU, but {} has {}. Lower it, or set cluster.hosts",
                   config.source, config.trainer.ranks, host_name(), count_gpus());
}

void require_named_devices(const RunConfig& config, const RoleSpec& role) {
  for (const std::int64_t device : role.location.devices) {
    if (!uses_gpu(config) || std::cmp_less(device, count_gpus())) continue;
    throw InputError("the role {} is to have GPU {}, but {} has only {}, counted from 0", role.name, device,
                     host_name(), count_gpus());
  }
}

void require_kernels(const RunConfig& config, std::int64_t width, c10::Device device) {
  if (device.is_cpu() || !config.kernels.use_tma.value_or(false)) return;
  if (const std::string why = gpu::why_no_tiles(width, trainer_type(config), device); !why.empty()) {
    throw InputError("kernels.use_tma is true, but the Hopper kernel cannot run on the {}: {}. Set it to auto",
                     gpu::info(device).name, why);
  }
}

OpenDevice open_device(const RunConfig& config, std::size_t slot, bool decodes) {
  if (!uses_gpu(config)) return {};
  const c10::Device device = gpu::device_at(slot % count_gpus());
  if (!gpu::info(device).has_bfloat16() && (config.model.dtype == "bfloat16" || config.rollout.dtype == "bfloat16")) {
    throw InputError("the {} of {} has no bfloat16. Set model.dtype and rollout.dtype to float32",
                     gpu::info(device).name, host_name());
  }
  OpenDevice opened{device, gpu::open(device)};
  gpu::bind_thread(device, decodes ? gpu::Priority::urgent : gpu::Priority::usual);
  return opened;
}

c10::ScalarType trainer_type(const RunConfig& config) {
  return config.model.dtype == "bfloat16" ? c10::kBFloat16 : c10::kFloat;
}

c10::ScalarType sampler_type(const RunConfig& config) {
  return uses_gpu(config) && config.rollout.dtype == "bfloat16" ? c10::kBFloat16 : c10::kFloat;
}

c10::ScalarType packed_type(const RunConfig& config) {
  if (config.rollout.dtype == "bfloat16") return c10::kBFloat16;
  return config.rollout.dtype == "float16" ? c10::kHalf : c10::kFloat;
}

std::string unused_gpus_warning(const RunConfig& config, const std::string& host, std::int64_t gpus) {
  if (gpus == 0 || uses_gpu(config)) return "";
  return fmt::format("{} has {} GPU{}, which this run leaves unused: {}", host, gpus, gpus == 1 ? "" : "s",
                     gpu::driver() == nullptr ? gpu::inventory().problem : "model.device is not cuda");
}

}  // namespace troupe
