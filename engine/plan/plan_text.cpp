#include <algorithm>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/role_table.hpp>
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
  std::string others;
  if (trainer.context_parallel > 1) others += fmt::format(", {} context-parallel", trainer.context_parallel);
  if (trainer.expert_parallel > 1) others += fmt::format(", {} expert-parallel", trainer.expert_parallel);
  if (trainer.tensor_parallel == 1 && trainer.shard == "none" && others.empty()) return "";
  return fmt::format(" ({} tensor-parallel{}, shard {})", trainer.tensor_parallel, others, trainer.shard);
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

std::string count_text(std::int64_t parameters) {
  const auto millions = static_cast<double>(parameters) / 1e6;
  return millions < 0.05 ? std::to_string(parameters) : fmt::format("{:.{}f}M", millions, millions < 10 ? 2 : 0);
}

std::string describe(const ModelSpec& spec) {
  return fmt::format("{}, {} parameters", spec.family, count_text(spec.parameter_count()));
}

/// Describes the roles. The text is empty for one trainer beside one sampler in float32.
std::string describe_roles(const RunConfig& config, const RoleTable& roles) {
  std::vector<std::string> parts;
  bool is_plain = config.rollout.dtype == "float32" && !config.cluster.colocate;
  for (const RoleSpec& role : roles.by_device()) {
    if (role.kind == RoleKind::reward) continue;
    std::string& part = parts.emplace_back(fmt::format("{} x {}", role.name, role.count));
    if (role.kind == RoleKind::trainer) part += layout_of(config.trainer);
    if (role.kind == RoleKind::sampler)
      part += fmt::format(" with {} weights{}", config.rollout.dtype, config.cluster.colocate ? ", taking turns" : "");
    is_plain = is_plain && role.count == 1 && (role.kind == RoleKind::trainer || role.kind == RoleKind::sampler);
  }
  return is_plain ? "" : fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<std::string> idle_settings(const Plan& plan) {
  const RunConfig &config = plan.config, defaults;
  std::vector<std::string> warnings;
  if (config.critic.warmup_steps >= plan.end.step && plan.critic)
    warnings.emplace_back("all steps are within critic.warmup_steps, so only the critic is trained");
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.weight == 0) warnings.push_back(fmt::format("the weight of {} is 0, so it teaches nothing", role.name));
  }
  if (is_supervised_learning(config) && (!config.reward.type.empty() || !config.reward.parts.text.empty() ||
                                         config.algorithm.group_size != defaults.algorithm.group_size ||
                                         config.rollout.max_new_tokens != defaults.rollout.max_new_tokens ||
                                         config.rollout.temperature != defaults.rollout.temperature)) {
    warnings.emplace_back("sft samples nothing, so reward, rollout and algorithm.group_size have no effect");
  }
  if (plan.agent &&
      (config.data.max_prompt_tokens != defaults.data.max_prompt_tokens ||
       config.tools.max_turns != defaults.tools.max_turns || config.tools.max_calls != defaults.tools.max_calls ||
       config.tools.timeout_seconds != defaults.tools.timeout_seconds)) {
    warnings.emplace_back(
        "an agent makes its own prompts and runs its own tools, so data.max_prompt_tokens and the limits of the "
        "section tools have no effect. The section agent has its limits");
  }
  if (!config.agent.command.empty() && config.agent.concurrency != defaults.agent.concurrency)
    warnings.emplace_back("a program plays one episode, so agent.concurrency has no effect. Set agent.workers");
  if (config.sync.delta == true && (config.rollout.dtype == "float32" || streams_version(config, /*is_kept=*/false)))
    warnings.emplace_back("sync.delta has no effect with a rollout.dtype of float32, or with cluster.colocate");
  if (!plan.agent && (config.gateway.host != defaults.gateway.host || config.gateway.port != defaults.gateway.port ||
                      config.agent.timeout_seconds != defaults.agent.timeout_seconds || config.agent.workers ||
                      config.agent.max_context_tokens != defaults.agent.max_context_tokens)) {
    warnings.emplace_back("the run names no agent, so the sections agent and gateway have no effect");
  }
  return warnings;
}

std::string describe_place(const RoleSpec& role, bool supervised) {
  const auto& [where, hosts, devices] = role.location;
  std::string text = has_processes(role, supervised) ? "own processes" : "this process";
  if (!hosts.empty()) text += fmt::format(" on {}", fmt::join(hosts, ", "));
  if (!devices.empty()) text += fmt::format(", devices {}", fmt::join(devices, ", "));
  const Restart restart = restart_of(role, supervised);
  return text + (restart == Restart::never   ? "; not restarted"
                 : restart == Restart::alone ? "; restarted alone"
                                             : "; restarted from a checkpoint");
}

std::string describe_work(const RoleSpec& role, const RunConfig& config) {
  std::string text = role.model.empty() ? "" : "; holds " + role.model;
  if (!role.data_sources.empty()) text += fmt::format("; for {}", fmt::join(role.data_sources, ", "));
  if (role.data_sources.empty() && !role.other_sources.empty()) text += "; for the other sources";
  if (role.kind == RoleKind::sampler && config.rollout.tensor_parallel > 1)
    text += fmt::format("; each of {} ranks", config.rollout.tensor_parallel);
  if (role.kind == RoleKind::sampler && has_agent(config)) text += "; answers the agent through the gateway";
  if (role.kind == RoleKind::trainer && has_critic(config)) text += "; holds the critic too";
  return text;
}

}  // namespace

std::string describe_topology(const RunConfig& config, bool supervised) {
  const RoleTable roles(config);
  std::size_t width = 0;
  for (const RoleSpec& role : roles) width = std::max(width, fmt::formatted_size("{} x {}", role.name, role.count));
  std::vector<std::string> lines;
  if (roles.first(RoleKind::source) == nullptr) lines.emplace_back("   the data");
  for (const RoleSpec& role : roles) {
    if (role.kind == RoleKind::follower) continue;
    const char* arrow = role.kind == RoleKind::source ? "  " : role.kind == RoleKind::listener ? " +" : "->";
    lines.push_back(fmt::format("{} {:<{}}  {}{}", arrow, fmt::format("{} x {}", role.name, role.count), width,
                                describe_place(role, supervised), describe_work(role, config)));
    if (role.kind == RoleKind::trainer && roles.first(RoleKind::sampler) != nullptr)
      lines.emplace_back("-> weights, back to rollout");
  }
  if (!supervised)
    lines.emplace_back(
        "With troupe launch, or troupe::Processes in C++, workers have their own processes and are restarted.");
  return fmt::format("flow    {}", fmt::join(lines, "\n        "));
}

std::string describe_plan(const Plan& plan) {
  const RunConfig& config = plan.config;
  const ModelSpec& spec = plan.model.spec;
  const auto count = [&](Subset subset) { return count_text(spec.parameter_count(subset)); };
  std::string text = fmt::format("model   {}: {}, {} parameters{}, {} on {}\n",
                                 plan.resume.checkpoint ? plan.model.files.folder().string() : config.model.path,
                                 spec.family, count(spec.has_adapters() ? Subset::frozen : Subset::all),
                                 spec.has_adapters() ? fmt::format(" and {} in adapters", count(Subset::trained)) : "",
                                 config.model.dtype, uses_gpu(config) ? "GPUs" : "the CPU");
  text += fmt::format("data    {}, {}\n", describe(plan.train, "training", plan.prompt_limit),
                      describe(plan.held_out, "held-out", plan.prompt_limit));
  const RoleTable roles(config);
  if (is_supervised_learning(config)) {
    text += fmt::format("steps   {} of {} rows; supervised\n", plan.end.step, config.trainer.prompts_per_step);
  } else {
    text += fmt::format("steps   {} of {} prompts x {} samples; {}, staleness at most {}\n", plan.end.step,
                        config.trainer.prompts_per_step, config.algorithm.group_size,
                        mode_of(config, staleness_in_use(config)), staleness_in_use(config));
  }
  if (const std::string line = describe_roles(config, roles); !line.empty()) text += "roles   " + line + '\n';
  for (const RoleSpec& role : roles) {
    if (!role.model.empty())
      text += fmt::format("{:<7} {}: {}\n", role.name, role.model, describe(plan.stage_models.at(role.name).spec));
  }
  if (plan.critic)
    text += fmt::format("critic  {}: {}\n", config.critic.path.empty() ? "from the model" : config.critic.path,
                        describe(plan.critic->spec));
  if (plan.dialogue && !plan.tools.by_name.empty()) {
    text +=
        fmt::format("tools   {}; {} format, at most {} turns\n", fmt::join(std::views::keys(plan.tools.by_name), ", "),
                    name_of(plan.dialogue->format()), config.tools.max_turns);
  }
  if (plan.tools.user)
    text += fmt::format("user    the environment answers, in at most {} turns\n", config.tools.max_turns);
  if (plan.agent) {
    text += fmt::format("agent   {}; {} episodes at once, each with {} sampled tokens in contexts of {}\n",
                        plan.agent->description, plan.agent->episodes_at_once, config.rollout.max_new_tokens,
                        context_limit(config, spec.context));
  }
  text += fmt::format("folder  {}", config.run.dir);
  if (plan.resume.checkpoint) text += fmt::format(", resuming after step {}", plan.start.position.step);
  for (const auto& damage : plan.resume.damaged) text += "\nwarning: " + damage.text;
  if (plan.dialogue && !plan.tools.by_name.empty() && !plan.dialogue->shows(plan.tools.schemas) &&
      config.data.system_prompt.empty())
    text += "\nwarning: the chat template does not show the tools. Unless the prompts do, set data.system_prompt";
  if (const std::string idle = idle_clip_warning(config); plan.sets_clip && !idle.empty()) text += "\nwarning: " + idle;
  for (const auto& warnings : {plan.warnings, idle_settings(plan)}) {
    for (const std::string& warning : warnings) text += "\nwarning: " + warning;
  }
  if (config.algorithm.group_size == 1 && !roles.has_teacher() && !roles.has_own_steps() &&
      Algorithm(config, plan.own).compares_within_groups())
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
