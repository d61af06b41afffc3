#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/files.hpp>

namespace troupe {

// What follows from a completed config.

/// A run file's name of a type, as safetensors spells it.
std::string safetensors_dtype(std::string_view dtype);
inline std::string sampler_dtype(const RunConfig& config) { return safetensors_dtype(config.rollout.dtype); }

/// Whether the run trains on given completions, and so has no sampler and no reward.
inline bool is_supervised_learning(const RunConfig& config) { return config.algorithm.name == "sft"; }

inline bool has_agent(const RunConfig& config) {
  return !config.agent.path.empty() || !config.agent.module.empty() || !config.agent.command.empty();
}

/// The most tokens that an agent's call may have with its reply.
inline std::int64_t context_limit(const RunConfig& config, std::int64_t model_context) {
  return std::min(config.agent.max_context_tokens, model_context);
}

/// The most tokens that follow the prompt in this sample of a group.
inline std::int64_t length_limit(const RunConfig::Rollout& rollout, std::int64_t row, std::int64_t samples,
                                 std::int64_t sample) {
  if (rollout.lengths.empty()) return rollout.max_new_tokens;
  return std::min(rollout.max_new_tokens, rollout.lengths[(row * samples + sample) % rollout.lengths.size()]);
}

inline bool has_critic(const RunConfig& config) { return config.algorithm.advantage == "gae"; }

/// The temperature at which held-out prompts are sampled. The KL divergence from a teacher is a mean over samples, of
/// which the likeliest tokens say nothing.
inline double validation_temperature(const RunConfig& config) {
  const bool needs_samples = config.algorithm.name == "distill" && config.validation.temperature == 0;
  return needs_samples ? config.rollout.temperature : config.validation.temperature;
}

/// How far ahead of the newest version prompts are admitted. Roles that take turns gain nothing from the whole bound.
inline std::int64_t staleness_in_use(const RunConfig& config) {
  return config.cluster.colocate ? config.sync.every_steps - 1 : config.sync.max_staleness.value_or(0);
}

/// The most training samples that the samplers have been asked for at one time.
inline std::int64_t samples_in_flight(const RunConfig& config) {
  return (staleness_in_use(config) + 1) * config.trainer.prompts_per_step * config.algorithm.group_size;
}

/// Whether samplers read a version straight from the trainers' weights, which then cannot change until they have.
inline bool streams_versions(const RunConfig& config) {
  return config.cluster.colocate && !(config.run.deterministic && config.sync.every_steps > 1);
}

bool lists(const std::vector<std::string>& list, std::string_view entry);

/// Whether ssh would take it for one host.
bool is_host_name(std::string_view host);

/// The folder on this host that takes what is offloaded.
fs::path offload_folder(const RunConfig& config);
/// The offload folder, or nothing unless `list` has `entry`.
std::optional<fs::path> offload_folder(const RunConfig& config, const std::vector<std::string>& list,
                                       std::string_view entry);

/// Whether the run keeps the model that it began with: under adapters, or as the reference.
inline bool keeps_original(const RunConfig& config) { return config.lora.rank > 0 || config.algorithm.kl_coef > 0; }
/// Whether trainers hold that beside the model that they train.
inline bool copies_reference(const RunConfig& config) { return config.lora.rank == 0 && config.algorithm.kl_coef > 0; }

/// Whether that version is scored in mid-run: it is the first to be published at or after a multiple of
/// validation.every_steps.
bool is_validated(const RunConfig& config, std::int64_t version);

/// For each moment that this optimizer keeps, what precedes the weights' names in a checkpoint.
std::vector<std::string> moment_prefixes(const RunConfig::Trainer& settings);

/// What precedes the names of the reference model's tensors, and of the critic's.
inline constexpr const char* reference_prefix = "reference/";
inline constexpr const char* critic_prefix = "critic/";

}  // namespace troupe
