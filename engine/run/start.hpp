#pragma once

#include <map>
#include <optional>

#include <troupe/engine/run/checkpoint.hpp>

namespace troupe {

struct ModelConfig;
struct RunConfig;

/// The tensors that a run starts from, unread.
struct StartTensors {
  /// The model that the run began with, if it still needs that: under adapters, or as the reference.
  TensorSources original;
  TensorSources trained;
  /// Only on a resume.
  TensorSources moments;
  /// By version, for the samplers of a deterministic run.
  std::map<std::int64_t, TensorSources> older;

  /// Just the windows that this rank holds.
  TensorSources for_trainer(const RunConfig& config, const ModelSpec& spec, std::int64_t rank) const;
};

/// Downloads the model if need be. Its spec has the config's adapters. Throws InputError.
std::pair<Model, StartTensors> open_start(const RunConfig& config, const std::optional<Checkpoint>& resume);

/// The folder `name`, or else the hub's model of that name, which is downloaded with progress on stderr.
fs::path locate_model(const std::string& name);

/// The model that a folder or a name on the hub stands for, with any adapter in that folder merged into it. With
/// `settings.random_weights` it has no weights. Throws InputError.
Model open_named_model(const std::string& name, const ModelConfig& settings);

}  // namespace troupe
