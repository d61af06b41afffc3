#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/checkpoint_draft.hpp>
#include <troupe/engine/train/optimizer.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/peft_folder.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

/// Gives `known` the checksum that the weights must have, if an earlier checkpoint has them. Returns whether they do.
bool write_base(const fs::path& folder, const RunConfig& config, const ModelSettings& settings,
                const TensorSources& original, Checksums& known) {
  const std::string& dtype = original.front().dtype;
  write_model_settings(folder, settings, dtype == "F32" ? "float32" : dtype == "F16" ? "float16" : "bfloat16");
  const std::vector<Checkpoint> earlier = list_checkpoints(config.run.dir);
  const std::string name = folder.filename() / weights_name;
  bool is_sound = false;
  try {
    if (const Checksums sealed = earlier.empty() ? Checksums() : read_seal(earlier.back().folder);
        sealed.contains(name)) {
      known[name] = sealed.at(name);
      is_sound = hex_checksum(earlier.back().folder / name) == known[name];
    }
  } catch (const InputError&) {
    // Damage to that checkpoint must not keep this one from being written.
    is_sound = false;
  }
  if (is_sound) {
    link_or_copy(earlier.back().folder / name, folder / weights_name);
    return true;
  }
  // After a resume, `original` is read from that same damaged file.
  write_safetensors(folder / weights_name, original);
  return !known.contains(name) || hex_checksum(folder / weights_name) == known[name];
}

}  // namespace

CheckpointDraft::CheckpointDraft(const RunConfig& config, const CheckpointState& state, const ModelSpec& spec,
                                 const Provenance& provenance)
    : run_folder_(config.run.dir),
      keep_(config.checkpoint.keep),
      folder_(checkpoint_of(run_folder_, state.position.step).folder),
      older_dtype_(sampler_dtype(config)) {
  const Checkpoint partial{folder_.path()};
  const auto& [rank, alpha, targets] = config.lora;
  if (rank > 0) {
    const bool is_as_named =
        !config.model.random_weights && config.model.config_overrides.text.empty() && !has_adapter(config.model.path);
    const fs::path base = checkpoint_of(run_folder_, state.position.step).base_folder();
    write_adapter_settings(partial.adapter_folder(), spec, {rank, alpha, targets},
                           is_as_named ? config.model.path : base.string());
  } else {
    write_model_settings(partial.model_folder(), provenance.settings, "float32");
  }
  base_is_damaged_ = keeps_original(config) &&
                     !write_base(partial.base_folder(), config, provenance.settings, provenance.original, known_);
  write_json(partial.settings_file(), to_run_file(config));
  partial.write_state(state, provenance);
  files_.emplace_back(rank > 0 ? partial.adapter_folder() / adapter_name : partial.model_folder() / weights_name,
                      trained_tensors(spec, {""}));
  files_.emplace_back(partial.moments_file(), trained_tensors(spec, moment_prefixes(config.trainer)));
  for (const std::int64_t version : state.older_versions) {
    const fs::path file = partial.version_file(version);
    fs::create_directories(file.parent_path());
    files_.emplace_back(file, trained_tensors(spec, {""}, older_dtype_));
  }
}

void CheckpointDraft::store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const {
  ensure(tensor.dtype == "F32", "a checkpoint has the trainer's precision");
  files_[files_.front().has(tensor.name) ? 0 : 1].write(tensor, offset, bytes);
}

void CheckpointDraft::store_older(std::size_t index, const TensorInfo& tensor, std::size_t offset,
                                  std::span<const std::byte> bytes) const {
  ensure(tensor.dtype == older_dtype_, "an older version has the samplers' precision");
  files_.at(2 + index).write(tensor, offset, bytes);
}

void CheckpointDraft::commit(const std::vector<std::int64_t>& spared) {
  for (SafetensorsWriter& file : files_) file.sync();
  files_.clear();
  seal_folder(folder_.path(), known_);
  for (const auto& entry : fs::directory_iterator(folder_.path())) {
    if (entry.is_directory()) File(entry, File::Mode::read).sync();
  }
  File(folder_.path(), File::Mode::read).sync();
  folder_.commit();
  prune_checkpoints(run_folder_, keep_, spared);
  if (base_is_damaged_) {
    throw Error(
        "base/{} is damaged, in all checkpoints of {}. The training is saved: to go on, copy that file from a "
        "one-step run of the same settings",
        weights_name, run_folder_.string());
  }
}

}  // namespace troupe
