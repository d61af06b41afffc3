#include <cstring>

#include <troupe/engine/checkpoint/checkpoint_draft.hpp>
#include <troupe/engine/checkpoint/shared_base.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/peft_folder.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

/// Starts a model's file, in which the `carried` tensors are there already and the others are still to come.
SafetensorsWriter start_file(const fs::path& path, std::vector<TensorInfo> tensors, const TensorSources& carried) {
  tensors.insert(tensors.end(), carried.begin(), carried.end());
  SafetensorsWriter file(path, tensors);
  file.copy(carried);
  return file;
}

/// A version that only waits for its score loses that if its file cannot be read, which must not cost the checkpoint.
void copy_version(const Checkpoint& to, std::int64_t version, const TensorSources& tensors, CheckpointState& state) {
  const fs::path file = to.version_file(version);
  fs::create_directories(file.parent_path());
  try {
    write_safetensors(file, tensors);
  } catch (const InputError&) {
    if (std::ranges::count(state.older_versions, version) > 0) throw;
    fs::remove(file);
    std::erase(state.unscored_versions, version);
  }
}

}  // namespace

CheckpointDraft::CheckpointDraft(const RunConfig& config, CheckpointState state, const ModelSpec& spec,
                                 const Provenance& provenance)
    : run_folder_(config.run.dir),
      keep_(config.checkpoint.keep),
      folder_(checkpoint_of(run_folder_, state.position.step).folder),
      trained_(trained_tensors(spec, {""})) {
  const Checkpoint partial{folder_.path()};
  const TensorSources& carried = provenance.settings.carried;
  const auto& [rank, alpha, targets] = config.lora;
  if (rank > 0) {
    const bool is_as_named =
        !config.model.random_weights && config.model.config_overrides.text.empty() && !has_adapter(config.model.path);
    const fs::path base = checkpoint_of(run_folder_, state.position.step).base_folder();
    write_adapter_settings(partial.adapter_folder(), spec, {rank, alpha, targets},
                           is_as_named ? config.model.path : base.string(), is_as_named ? config.model.revision : "");
  } else {
    write_model_settings(partial.model_folder(), provenance.settings, "float32");
  }
  if (keeps_original(config)) {
    write_base_settings(partial.base_folder(), provenance.settings, provenance.original.front().dtype);
    if (const auto shared = share_base(run_folder_, partial)) {
      known_.insert(*shared);
    } else {
      base_.emplace(start_file(partial.base_folder() / weights_name, provenance.original, carried));
    }
  }
  write_run_file(partial.settings_file(), config);
  for (const std::int64_t version : state.stored_versions()) {
    const auto on_disk = provenance.versions_on_disk.find(version);
    if (on_disk == provenance.versions_on_disk.end()) {
      missing_versions_.push_back(version);
    } else {
      copy_version(partial, version, cast(on_disk->second, sampler_dtype(config)), state);
    }
  }
  partial.write_state(state, provenance);
  files_.push_back(rank > 0 ? SafetensorsWriter(partial.adapter_folder() / adapter_name, trained_)
                            : start_file(partial.model_folder() / weights_name, trained_, carried));
  files_.emplace_back(partial.moments_file(), trained_tensors(spec, moment_prefixes(config.trainer)));
  if (const auto& critic = provenance.critic) {
    write_model_settings(partial.critic().folder, *critic, "float32");
    critic_files_.emplace_back(partial.critic().folder / weights_name, trained_tensors(critic->spec, {""}));
    critic_files_.emplace_back(partial.critic().moments_file(),
                               trained_tensors(critic->spec, moment_prefixes(config.trainer)));
  }
}

void CheckpointDraft::store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const {
  ensure(tensor.dtype == "F32", "a checkpoint has the trainer's precision");
  const bool is_critic = tensor.name.starts_with(critic_prefix);
  const std::vector<SafetensorsWriter>& files = is_critic ? critic_files_ : files_;
  TensorInfo stored = tensor;
  if (is_critic) stored.name.erase(0, std::strlen(critic_prefix));
  files.at(files.front().has(stored.name) ? 0 : 1).write(stored, offset, bytes);
}

void CheckpointDraft::store_base(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const {
  if (base_) base_->write(tensor, offset, bytes);
}

void CheckpointDraft::begin_older(std::int64_t version, std::span<const TensorInfo> arriving) {
  std::map<std::string_view, std::string> dtypes;
  for (const TensorInfo& tensor : arriving) dtypes[tensor.name] = tensor.dtype;
  std::vector<TensorInfo> tensors = trained_;
  for (TensorInfo& tensor : tensors) {
    tensor.bytes = tensor.bytes / element_bytes(tensor.dtype) * element_bytes(dtypes.at(tensor.name));
    tensor.dtype = dtypes.at(tensor.name);
  }
  const fs::path file = Checkpoint{folder_.path()}.version_file(version);
  fs::create_directories(file.parent_path());
  files_.emplace_back(file, tensors);
}

void CheckpointDraft::store_older(const TensorInfo& tensor, std::size_t offset,
                                  std::span<const std::byte> bytes) const {
  files_.back().write(tensor, offset, bytes);
}

void CheckpointDraft::commit(const std::vector<std::int64_t>& spared) {
  for (SafetensorsWriter& file : files_) file.sync();
  for (SafetensorsWriter& file : critic_files_) file.sync();
  files_.clear();
  if (base_) base_->sync();
  seal_folder(folder_.path(), known_);
  for (const auto& entry : fs::directory_iterator(folder_.path())) {
    if (entry.is_directory()) File(entry, File::Mode::read).sync();
  }
  File(folder_.path(), File::Mode::read).sync();
  folder_.commit();
  prune_checkpoints(run_folder_, keep_, spared);
  if (base_) mend_bases(run_folder_, Checkpoint{folder_.target()}.base_folder());
}

}  // namespace troupe
