#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include <troupe/engine/checkpoint/checksums.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// What all checkpoints of a run get from outside the trainers.
struct Provenance {
  ModelSettings settings;
  /// These are the tensors of the model that the run began with, if it keeps that.
  std::vector<TensorInfo> original;
  Checksums model_checksums;
  /// Only the row counts of this data set are used.
  Dataset train;
  std::chrono::year_month_day date{};
  /// These are the checksums of the rewards' and the tools' files.
  Checksums code_checksums;
  /// The commit is empty unless the model came from the hub.
  std::string model_commit;
  /// These are the versions that are offered straight from files, for as long as a checkpoint may need them.
  std::map<std::int64_t, TensorSources> versions_on_disk;
  /// The critic is null unless the run has one.
  std::shared_ptr<const Model> critic;
};

/// These name the file of tensors in a Hugging Face folder and in a PEFT folder.
inline constexpr std::string_view weights_name = "model.safetensors", adapter_name = "adapter_model.safetensors";

/// Returns a tensor for each of `prefixes` and each trained weight of `spec`, as a checkpoint stores them.
std::vector<TensorInfo> trained_tensors(const ModelSpec& spec, const std::vector<std::string>& prefixes,
                                        const std::string& dtype = "F32");

/// A folder checkpoints/step_N. It has that name only while it is whole.
struct Checkpoint {
  fs::path folder;
  std::int64_t step = 0;

  /// These return the Hugging Face folders of the trained model, unless it has adapters, and of the original, if the
  /// run keeps that.
  fs::path model_folder() const { return folder / "model"; }
  fs::path base_folder() const { return folder / "base"; }
  /// Returns the PEFT folder of the adapters.
  fs::path adapter_folder() const { return folder / "adapter"; }
  bool has_adapters() const { return fs::exists(adapter_folder()); }
  fs::path moments_file() const { return folder / "optimizer.safetensors"; }
  /// Returns the critic as a sequence classifier, with its optimizer's moments beside it.
  Checkpoint critic() const { return {folder / "critic", step}; }
  fs::path version_file(std::int64_t version) const;

  struct Tensors {
    /// The original weights are empty if the checkpoint has no base_folder().
    TensorSources original;
    TensorSources trained;
  };
  /// Opens the model, whose spec has any adapters, and its tensors. Throws InputError.
  std::pair<Model, Tensors> open() const;
  /// Calls `read`, and adds the way out to an InputError that it throws.
  auto reading(const auto& read) const {
    try {
      return read();
    } catch (const InputError& error) {
      throw InputError("{}\nIf the checkpoint cannot be restored, remove {} to go back to the one before", error.what(),
                       folder.string());
    }
  }
  void write_state(const CheckpointState& state, const Provenance& provenance) const;
  /// Reads the checkpoint's state. Throws InputError.
  CheckpointState read_state() const;
  /// Returns the checksums of the files in model.path, if that was a folder.
  Checksums read_model_checksums() const;
  /// Returns the checksums of the rewards' and the tools' files, or none if the checkpoint has not recorded them.
  Checksums read_code_checksums() const;
  /// Returns the model's commit on the hub. It is empty unless the model came from there and the checkpoint has
  /// recorded that.
  std::string read_model_commit() const;
  /// Returns the day that the run began. Throws InputError.
  std::chrono::year_month_day read_date() const;
  /// Returns the samplers' weights of one of the state's older versions. Throws InputError.
  TensorSources open_version(const ModelSpec& spec, std::int64_t version) const;
  /// Returns the optimizer's tensors, named by each of `prefixes` and each trained weight of `spec`. Throws InputError.
  TensorSources open_moments(const ModelSpec& spec, const std::vector<std::string>& prefixes) const;
  /// Returns the path of the run file that the checkpoint was trained with.
  fs::path settings_file() const { return folder / "config.json"; }
  /// Copies the model, with any adapters merged, to `out`. A new
  /// folder appears whole or not at all. In one that exists, the model's files are replaced one by one and any others
  /// stay.
  void export_to(const fs::path& out, const std::string& dtype = "float32") const;
  /// Copies adapter_folder() and the tokenizer to a new or empty folder. A base model that exists nowhere else as it
  /// was trained goes along, as base/.
  void export_adapter_to(const fs::path& out) const;
};

inline fs::path checkpoints_folder(const fs::path& run_folder) { return run_folder / "checkpoints"; }

/// Returns the run's checkpoints, oldest first.
std::vector<Checkpoint> list_checkpoints(const fs::path& run_folder);

/// The newest checkpoint whose checksums hold, and the damaged ones after it.
struct Resume {
  struct Damage {
    Checkpoint checkpoint;
    /// This sentence names the folder and the file.
    std::string text;
  };

  std::optional<Checkpoint> checkpoint;
  std::vector<Damage> damaged;
};

/// Finds the newest undamaged checkpoint, and changes nothing. Throws InputError if there are checkpoints, and all are
/// damaged.
Resume newest_sound_checkpoint(const fs::path& run_folder);

/// Returns where that step's checkpoint is, or would be.
Checkpoint checkpoint_of(const fs::path& run_folder, std::int64_t step);

/// Removes all but the `keep` newest, and those of the `spared` steps.
void prune_checkpoints(const fs::path& run_folder, std::int64_t keep, const std::vector<std::int64_t>& spared);

/// Returns `spec` with any adapters of the config. Throws InputError.
ModelSpec as_trained(const ModelSpec& spec, const RunConfig& config);

}  // namespace troupe
