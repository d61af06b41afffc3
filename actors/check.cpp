// This file checks a job before it starts.

#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/actors/job.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/plan/reward_trial.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe {

void fit_own_parts(RunConfig& config, const OwnParts& own) {
  // A program's own loss takes the ratio to the sampler itself.
  if (own.loss && leaves_correction_open(config.algorithm)) config.algorithm.decoupled = false;
  const RunConfig whole = completed(config);
  if (own.advantage && Algorithm(whole).kl_in_reward > 0) {
    throw InputError("{}: an advantage function cannot see a KL term in the reward. Set algorithm.kl_in to loss",
                     whole.source);
  }
  if (own.loss && Algorithm(whole).decoupled) {
    throw InputError(
        "{}: a loss function takes the ratio to the sampler itself, so algorithm.decoupled would count it twice. "
        "Turn that off, and weigh the tokens in the function",
        whole.source);
  }
  if (own.advantage && (has_critic(whole) || is_supervised_learning(whole))) {
    throw InputError("{}: an advantage function has no place under {}. A stage can add to each token's advantage",
                     whole.source, whole.algorithm.name);
  }
}

std::string check_job(RunConfig given, const JobOptions& options, Hardware hardware, bool supervised) {
  fit_own_parts(given, options.own);
  Plan plan = make_plan(given, {options.reward, options.allow_changes, options.tools});
  plan.own = options.own;
  const RunConfig& config = plan.config;
  if (hardware.device_gib && given.model.device == "auto" && !uses_gpu(config)) {
    // This cannot come before the plan is made, which compares the settings with those of a run that it would resume.
    given.model.device = "cuda";
    given.algorithm = plan.config.algorithm;
    plan.config = completed(given);
  }
  if (const auto& gpus = gpu::inventory().devices; uses_gpu(config) && !hardware.device_gib && !gpus.empty()) {
    hardware.device_gib = std::ranges::min(gpus, {}, &gpu::DeviceInfo::memory_mib).memory_mib / 1024;
    if (config.cluster.hosts.empty() && hardware.gpus == 0) {
      hardware.gpus = gpus.size();
      require_devices(config);
      if (config.kernels.use_tma.value_or(false))
        require_kernels(config, plan.model.spec.width, open_device(config, 0).device);
    }
  }
  RunConfig as_started = config;
  as_started.cluster.is_one_process = !supervised;
  plan.config.trainer.micro_batch_tokens = micro_batch_size(as_started, workload_of(plan), hardware.host_mib());
  const Placement placement = place_on_hosts(plan.config);
  choose_network(plan.config, placement.several_hosts);
  std::vector<std::string> parts{describe_plan(plan), describe_topology(config, supervised), show_prompt(plan),
                                 try_reward(plan)};
  if (!config.cluster.hosts.empty()) parts.push_back(describe_placement(config, placement));
  parts.push_back(describe_memory(config, workload_of(plan), hardware));
  for (const std::string& warning : host_warnings(config)) parts.push_back("warning: " + warning);
  if (const std::string unused = unused_gpus_warning(config, host_name(), visible_gpus()); !unused.empty())
    parts.push_back("warning: " + unused);
  return fmt::format("{}", fmt::join(parts, "\n"));
}

}  // namespace troupe
