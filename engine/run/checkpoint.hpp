#pragma once

#include <vector>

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
  CheckpointState read_state() const;
  /// The optimizer's tensors, named by each of `prefixes` and each weight of `spec`. Throws InputError.
  TensorSources open_moments(const ModelSpec& spec, const std::vector<std::string>& prefixes) const;
  /// Copies the model to `out`, which appears whole or not at all, in place of what was there.
  void export_to(const fs::path& out) const;
};

/// Oldest first.
std::vector<Checkpoint> list_checkpoints(const fs::path& run_folder);

/// Writes a checkpoint with the config and tokenizer of `original`, and only then removes all but the newest `keep`.
/// If that step has a checkpoint already, it stays.
Checkpoint write_checkpoint(const fs::path& run_folder, const CheckpointState& state, const fs::path& original,
                            const CheckpointTensors& tensors, std::int64_t keep);

/// Removes what a killed run left half written or half removed.
void remove_partial_checkpoints(const fs::path& run_folder);

}  // namespace troupe
