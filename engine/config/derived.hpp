#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/files.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe {

// These functions work out what follows from a completed config.

/// Returns a run file's name of a type as safetensors spells it.
std::string safetensors_dtype(std::string_view dtype);
inline std::string sampler_dtype(const RunConfig& config) { return safetensors_dtype(config.rollout.dtype); }

/// Whether the run trains on given completions, and so has no sampler and no reward.
inline bool is_supervised_learning(const RunConfig& config) { return config.algorithm.name == "sft"; }

inline bool has_agent(const RunConfig& config) {
  return !config.agent.path.empty() || !config.agent.module.empty() || !config.agent.command.empty();
}

/// Returns the most tokens that an agent's call may have with its reply.
inline std::int64_t context_limit(const RunConfig& config, std::int64_t model_context) {
  return std::min(config.agent.max_context_tokens, model_context);
}

/// Returns the most tokens that follow the prompt in this sample of a group.
inline std::int64_t length_limit(const RunConfig::Rollout& rollout, std::int64_t row, std::int64_t samples,
                                 std::int64_t sample) {
  if (rollout.lengths.empty()) return rollout.max_new_tokens;
  return std::min(rollout.max_new_tokens, rollout.lengths[(row * samples + sample) % rollout.lengths.size()]);
}

inline bool has_critic(const RunConfig& config) { return config.algorithm.advantage == "gae"; }

/// Returns the temperature at which held-out prompts are sampled. The KL divergence from a teacher is a mean over
/// samples, of which the likeliest tokens say nothing.
inline double validation_temperature(const RunConfig& config) {
  const bool needs_samples = config.algorithm.name == "distill" && config.validation.temperature == 0;
  return needs_samples ? config.rollout.temperature : config.validation.temperature;
}

/// Returns what the tokens of a task are drawn from. Held-out prompts take the rollout's cuts, unless they have their
/// own.
inline Distribution distribution_of(const RunConfig& config, double temperature, bool held_out) {
  const RunConfig::Rollout& rollout = config.rollout;
  if (!held_out) return {temperature, rollout.top_k, rollout.top_p, rollout.min_p};
  const RunConfig::Validation& own = config.validation;
  return {temperature, own.top_k.value_or(rollout.top_k), own.top_p.value_or(rollout.top_p),
          own.min_p.value_or(rollout.min_p)};
}

/// Returns how far ahead of the newest version prompts are admitted. Roles that take turns gain nothing from the whole
/// bound.
inline std::int64_t staleness_in_use(const RunConfig& config) {
  return config.cluster.colocate ? config.sync.every_steps - 1 : config.sync.max_staleness.value_or(0);
}

/// Returns the most training samples that the samplers have been asked for at one time.
inline std::int64_t samples_in_flight(const RunConfig& config) {
  return (staleness_in_use(config) + 1) * config.trainer.prompts_per_step * config.algorithm.group_size;
}

/// Whether samplers and trainers are threads that share the cores of a CPU. A sampler that waits for weights then
/// leaves no core idle, so copies that only spare it the wait are not worth their memory. It reads most versions
/// straight from the trainer's weights. Only one that has to outlast the next update is copied into buckets: in a
/// deterministic run, for held-out prompts, or with sync.every_steps above 1.
inline bool shares_cpu(const RunConfig& config) {
  return config.cluster.is_one_process && config.model.device == "cpu";
}

inline bool updates_in_place(const RunConfig& config) {
  return config.rollout.update_in_place.value_or(shares_cpu(config));
}

/// Returns a bucket's size. Small buckets stay in a CPU's cache between the trainer's copy and the sampler's.
inline double bucket_mib(const RunConfig& config) {
  return shares_cpu(config) ? std::min(config.sync.bucket_mib, 8.0) : config.sync.bucket_mib;
}

/// Whether samplers read a version straight from the trainers' weights, until the next update revokes it. Under
/// cluster.colocate that update waits for them. Otherwise it has to publish a version that will do in its place, which
/// none does for one that `is_kept` to be asked for by number.
inline bool streams_version(const RunConfig& config, bool is_kept) {
  if (config.cluster.colocate) return !(config.run.deterministic && config.sync.every_steps > 1);
  return shares_cpu(config) && config.sync.every_steps == 1 && !is_kept && config.sync.delta != true;
}

/// Whether each step is sampled by the weights that it trains, with the same products, in the trainer's process.
/// Recorded products round differently from the trainer's own, so a deterministic run cannot use them.
inline bool can_replay(const RunConfig& config) {
  return shares_cpu(config) && config.sync.max_staleness == 0 && !config.cluster.colocate &&
         !is_supervised_learning(config) && !config.run.deterministic && config.model.dtype == "float32" &&
         config.rollout.dtype == "float32" && config.rollout.quantization == "none" &&
         config.rollout.tensor_parallel == 1 && config.trainer.tensor_parallel == 1 &&
         config.trainer.context_parallel == 1;
}

bool lists(const std::vector<std::string>& list, std::string_view entry);

/// Whether ssh would take it for one host.
bool is_host_name(std::string_view host);

/// Returns the folder on this host that takes what is offloaded.
fs::path offload_folder(const RunConfig& config);
/// Returns the offload folder if `list` has `entry`, and else nothing.
std::optional<fs::path> offload_folder(const RunConfig& config, const std::vector<std::string>& list,
                                       std::string_view entry);

/// Whether the run keeps the model that it began with: under adapters, or as the reference.
inline bool keeps_original(const RunConfig& config) { return config.lora.rank > 0 || config.algorithm.kl_coef > 0; }
/// Whether trainers hold the original model beside the one that they train.
inline bool copies_reference(const RunConfig& config) { return config.lora.rank == 0 && config.algorithm.kl_coef > 0; }

/// Whether that version is scored in mid-run: it is the first to be published at or after a multiple of
/// validation.every_steps.
bool is_validated(const RunConfig& config, std::int64_t version);

/// Returns what precedes the weights' names in a checkpoint, for each moment that this optimizer keeps.
std::vector<std::string> moment_prefixes(const RunConfig::Trainer& settings);

/// These prefixes precede the names of the reference model's tensors, and of the critic's.
inline constexpr const char* reference_prefix = "reference/";
inline constexpr const char* critic_prefix = "critic/";

}  // namespace troupe
