#include <algorithm>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/plan/plan.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/spill_file.hpp>
#include <troupe/kernels/cpu/cores.hpp>

namespace troupe {
namespace {

std::string_view mode_of(const RunConfig& config, std::int64_t staleness) {
  const RunConfig::Sync& sync = config.sync;
  if (config.run.deterministic) return "deterministic";
  if (staleness == 0) return "on-policy";
  if (staleness < sync.every_steps) return "streaming";
  return sync.partial_rollout ? "fully asynchronous" : "stale samples";
}

std::string layout_of(const RunConfig::Trainer& trainer) {
  if (trainer.tensor_parallel == 1 && trainer.shard == "none") return "";
  return fmt::format(" ({} tensor-parallel, shard {})", trainer.tensor_parallel, trainer.shard);
}

std::string describe(const Dataset& data, std::string_view kind, std::int64_t limit) {
  if (data.uncounted() > 0) {
    return fmt::format("{} {} prompts (about {:.1f}% will be skipped: over {} tokens)", data.rows(), kind,
                       100 * data.estimate.share_too_long, limit);
  }
  std::string text = fmt::format("{} {} prompts", data.size(), kind);
  if (data.skipped() > 0) text += fmt::format(" ({} more skipped: over {} tokens)", data.skipped(), limit);
  return text;
}

}  // namespace

std::string describe_plan(const Plan& plan) {
  const RunConfig& config = plan.config;
  const ModelSpec& spec = plan.model.spec;
  const auto count = [&](Subset subset) {
    const auto millions = static_cast<double>(spec.parameter_count(subset)) / 1e6;
    if (millions < 0.05) return std::to_string(spec.parameter_count(subset));
    return fmt::format("{:.{}f}M", millions, millions < 10 ? 2 : 0);
  };
  std::string text = fmt::format("model   {}: {}, {} parameters{}, {} on {}\n",
                                 plan.resume.checkpoint ? plan.model.files.folder().string() : config.model.path,
                                 spec.family, count(spec.has_adapters() ? Subset::frozen : Subset::all),
                                 spec.has_adapters() ? fmt::format(" and {} in adapters", count(Subset::trained)) : "",
                                 config.model.dtype, uses_gpu(config) ? "GPUs" : "the CPU");
  text += fmt::format("data    {}, {}\n", describe(plan.train, "training", plan.prompt_limit),
                      describe(plan.held_out, "held-out", plan.prompt_limit));
  text += fmt::format("steps   {} of {} prompts x {} samples; {}, staleness at most {}\n", plan.end.step,
                      config.trainer.prompts_per_step, config.algorithm.group_size,
                      mode_of(config, staleness_in_use(config)), staleness_in_use(config));
  if (config.trainer.ranks > 1 || config.rollout.workers > 1 || config.rollout.dtype != "float32" ||
      config.cluster.colocate) {
    text += fmt::format("roles   trainer x {}{}, rollout x {} with {} weights{}\n", config.trainer.ranks,
                        layout_of(config.trainer), config.rollout.workers, config.rollout.dtype,
                        config.cluster.colocate ? ", taking turns" : "");
  }
  if (plan.dialogue) {
    text +=
        fmt::format("tools   {}; {} format, at most {} turns\n", fmt::join(std::views::keys(plan.tools.by_name), ", "),
                    name_of(plan.dialogue->format()), config.tools.max_turns);
  }
  text += fmt::format("folder  {}", config.run.dir);
  if (plan.resume.checkpoint) text += fmt::format(", resuming after step {}", plan.start.position.step);
  for (const auto& damage : plan.resume.damaged) text += "\nwarning: " + damage.text;
  if (plan.dialogue && !plan.dialogue->shows_tools() && config.data.system_prompt.empty())
    text += "\nwarning: the chat template does not show the tools. Unless the prompts do, set data.system_prompt";
  if (const std::string idle = idle_clip_warning(config); plan.sets_clip && !idle.empty()) text += "\nwarning: " + idle;
  if (config.algorithm.group_size == 1 && Algorithm(config, plan.own).compares_within_groups())
    text += "\nwarning: a group of one has no advantage, so nothing will be learned";
  return text;
}

std::vector<std::string> host_warnings(const RunConfig& config) {
  std::vector<std::string> warnings;
  if (uses_gpu(config)) return warnings;
  if (config.model.dtype == "bfloat16" && !cpu_has_bfloat16()) {
    warnings.push_back(fmt::format(
        "the CPU of {} only emulates bfloat16, so model.dtype saves memory there but is slower than float32",
        host_name()));
  }
  if (!(config.trainer.offload.empty() && config.rollout.offload.empty()) && is_in_memory(offload_folder(config))) {
    warnings.push_back(fmt::format(
        "the files of {} are kept in memory, so offloading there frees none. Set cluster.offload_dir to a disk",
        offload_folder(config).string()));
  }
  return warnings;
}

}  // namespace troupe
