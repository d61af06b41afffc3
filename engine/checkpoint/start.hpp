#pragma once

#include <map>
#include <optional>

#include <troupe/engine/checkpoint/checkpoint.hpp>

namespace troupe {

struct ModelConfig;
struct RunConfig;

/// The tensors that a run starts from, unread.
struct StartTensors {
  /// This is the model that the run began with, if it still needs that under adapters, or as the reference.
  TensorSources original;
  TensorSources trained;
  /// The optimizer's moments are set only on a resume.
  TensorSources moments;
  /// These are the samplers' weights of CheckpointState::stored_versions(), by version.
  std::map<std::int64_t, TensorSources> older;
  /// The critic's weights and moments, named as a trainer holds them.
  TensorSources critic;

  /// Returns the type of `original` in the trainers and in a checkpoint: that of its files, unless the run computes in
  /// fewer bits.
  std::string base_dtype(const RunConfig& config) const;
  /// Returns only the windows of the tensors that this rank holds.
  TensorSources for_trainer(const RunConfig& config, const ModelSpec& spec, std::int64_t rank,
                            const ModelSpec* critic_spec = nullptr) const;
};

/// Returns the checkpoint's state, with only those older versions that a run of this config has a use for. Throws
/// InputError.
CheckpointState state_for(const Checkpoint& checkpoint, const RunConfig& config);

/// If the newest checkpoint's base/ is damaged or missing, writes it anew from model.path, as far as that is still the
/// same model. It takes the run folder's lock meanwhile, unless the caller has that.
void restore_base(const RunConfig& config, bool has_lock);

/// Downloads the model if need be. Its spec has the config's adapters. Throws InputError.
std::pair<Model, StartTensors> open_start(const RunConfig& config, const std::optional<Checkpoint>& resume);

/// Opens the critic of the checkpoint, or else the one that the config names. Its tensors go into `tensors`. Throws
/// InputError.
Model open_critic(const RunConfig& config, const std::optional<Checkpoint>& resume, StartTensors& tensors);

/// Opens a folder or a name on the hub as a sequence classifier if it is one, and else as a language model. Throws
/// InputError.
Model open_any_model(const std::string& name, const std::string& revision);

/// Returns the folder `name`, or else the hub's model of that name, which is downloaded with progress on stderr.
fs::path locate_model(const std::string& name, const std::string& revision);
/// Finds or downloads the base model that an adapter's folder names.
fs::path locate_base_model(const fs::path& adapter);

/// Returns the commit that a model on the hub has in the cache. It is empty for a folder, and for a model that is not
/// there.
std::string commit_of(const ModelConfig& settings);

/// Returns the model that a folder or a name on the hub stands for, with any adapter in that folder merged into it.
/// With `settings.random_weights` it has no weights. Throws InputError.
Model open_named_model(const std::string& name, const ModelConfig& settings);

}  // namespace troupe
