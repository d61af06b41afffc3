#pragma once

#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// Each by itself. Throws InputError.
void check_keys(RunConfig& config);

/// Checks every key and how they go together, and fills in the defaults that depend on others. Throws InputError.
RunConfig completed(RunConfig config);

/// The value of `key` as an absolute path, where a relative one starts at `base`. Throws InputError.
std::string path_setting(const std::string& text, const fs::path& base, std::string_view key, std::string_view where);

/// A run file with every key, to be stored in the run folder.
Json to_run_file(RunConfig config);

/// The reverse. Paths are taken as they are.
RunConfig from_run_file(const Json& file);

/// rollout.dtype, as safetensors spells it.
std::string sampler_dtype(const RunConfig& config);

/// How far ahead of the newest version prompts are admitted. Roles that take turns gain nothing from the whole bound.
inline std::int64_t staleness_in_use(const RunConfig& config) {
  return config.cluster.colocate ? config.sync.every_steps - 1 : config.sync.max_staleness.value_or(0);
}

/// Whether samplers read a version straight from the trainers' weights, which then cannot change until they have.
inline bool streams_versions(const RunConfig& config) {
  return config.cluster.colocate && !(config.run.deterministic && config.sync.every_steps > 1);
}

bool lists(const std::vector<std::string>& list, std::string_view entry);

/// On this host.
fs::path offload_folder(const RunConfig& config);
/// That, if this offload list has the entry.
std::optional<fs::path> offload_folder(const RunConfig& config, const std::vector<std::string>& list,
                                       std::string_view entry);

/// Whether the run keeps the model that it began with: under adapters, or as the reference.
inline bool keeps_original(const RunConfig& config) { return config.lora.rank > 0 || config.algorithm.kl_coef > 0; }
/// Whether trainers hold that beside the model that they train.
inline bool copies_reference(const RunConfig& config) { return config.lora.rank == 0 && config.algorithm.kl_coef > 0; }

/// "key: old -> new" for each difference that a resume must not have.
std::vector<std::string> breaking_changes(RunConfig before, RunConfig now);

}  // namespace troupe
