#pragma once

#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/schedule/position.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

inline constexpr int checkpoint_format_version = 1;

struct CheckpointTensors {
  TensorSources weights, moments;
};

/// A folder checkpoints/step_N. It has that name only while it is whole.
struct Checkpoint {
  fs::path folder;
  std::int64_t step = 0;

  /// A Hugging Face folder.
  fs::path model_folder() const { return folder / "model"; }
  /// Calls `read`, and adds the way out to an InputError that it throws.
  auto reading(const auto& read) const {
    try {
      return read();
    } catch (const InputError& error) {
      throw InputError("{}\nIf the checkpoint cannot be restored, remove {} to go back to the one before", error.what(),
                       folder.string());
    }
  }
  CheckpointState read_state() const;
  /// The optimizer's tensors, named by each of `prefixes` and each weight of `spec`. Throws InputError.
  TensorSources open_moments(const ModelSpec& spec, const std::vector<std::string>& prefixes) const;
  /// The run file that it was trained with.
  fs::path settings_file() const { return folder / "config.json"; }
  /// Copies the model to `out`, unless that holds this step already. A new folder appears whole or not at all. In one
  /// that exists, the model's files are replaced one by one and any others stay.
  void export_to(const fs::path& out) const;
};

/// Oldest first.
std::vector<Checkpoint> list_checkpoints(const fs::path& run_folder);

/// Writes a checkpoint with the config and tokenizer of `original`, and only then removes all but the newest few.
/// If that step has a checkpoint already, it stays.
Checkpoint write_checkpoint(const RunConfig& config, const CheckpointState& state, const fs::path& original,
                            const CheckpointTensors& tensors);

/// Removes what a killed run left half written or half removed.
void remove_partial_checkpoints(const fs::path& run_folder);

}  // namespace troupe
