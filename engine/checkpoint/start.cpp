#include <algorithm>

#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/checkpoint/shared_base.hpp>
#include <troupe/engine/checkpoint/start.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/mesh.hpp>
#include <troupe/io/net/hub.hpp>
#include <troupe/io/partial_folder.hpp>
#include <troupe/models/peft_folder.hpp>
#include <troupe/models/random_weights.hpp>
#include <troupe/models/value_model.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

// An adapter's base may be another adapter.
constexpr int max_stacked_adapters = 8;

/// `above` are the folders of the adapters that will be added to it, from the topmost.
Model open_stack(const fs::path& folder, const ModelConfig& settings, std::vector<fs::path> above) {
  const auto open = [&] { return open_model(folder, !settings.random_weights, settings.config_overrides.text, above); };
  if (!has_adapter(folder)) return open();
  if (std::ssize(above) == max_stacked_adapters) {
    throw InputError("{}: the base models of its adapter never end. Check base_model_name_or_path", folder.string());
  }
  above.push_back(folder);
  // As in transformers, a model in the adapter's own folder is its base.
  Model model = fs::exists(folder / "config.json") ? open() : open_stack(locate_base_model(folder), settings, above);
  if (!settings.random_weights) model.weights = merge_adapter(model, folder);
  return model;
}

Model open_original(const RunConfig& config) {
  Model model = open_named_model(config.model.path, config.model);
  if (config.model.random_weights) model.weights = random_weights(model.spec, config.run.seed);
  return model;
}

std::pair<Model, StartTensors> start_anew(const RunConfig& config) {
  Model model = open_original(config);
  StartTensors tensors{.trained = std::exchange(model.weights, {})};
  if (keeps_original(config)) tensors.original = tensors.trained;
  model.spec = as_trained(model.spec, config);
  if (model.spec.has_adapters()) tensors.trained = random_weights(model.spec, config.run.seed);
  return {std::move(model), std::move(tensors)};
}

std::pair<Model, StartTensors> start_from(const Checkpoint& checkpoint, const RunConfig& config) {
  const RunConfig before = read_run_file(checkpoint.settings_file());
  // The checkpoint's config.json has the old ones in it, and no longer what they replaced.
  if (before.model.config_overrides != config.model.config_overrides) {
    throw InputError(
        "{}: model.config_overrides cannot change in a resume. Export {} and start a new run from that model",
        config.source, config.run.dir);
  }
  if (before.lora != config.lora) {
    throw InputError("{}: the lora keys cannot change in a resume. Export {} and start a new run from that model",
                     config.source, config.run.dir);
  }
  auto start = checkpoint.reading([&] {
    auto [model, tensors] = checkpoint.open();
    StartTensors all{keeps_original(config) ? std::move(tensors.original) : TensorSources(), std::move(tensors.trained),
                     checkpoint.open_moments(model.spec, moment_prefixes(config.trainer))};
    for (const std::int64_t version : state_for(checkpoint, config).stored_versions()) {
      all.older[version] = checkpoint.open_version(model.spec, version);
    }
    return std::pair(std::move(model), std::move(all));
  });
  TensorSources &original = start.second.original, &trained = start.second.trained;
  if (!copies_reference(config)) return start;
  // The run has a KL term that is new.
  if (original.empty()) original = open_original(config).weights;
  const auto same = [](const TensorInfo& a, const TensorInfo& b) { return a.name == b.name && a.shape == b.shape; };
  if (!std::ranges::equal(original, trained, same)) {
    throw InputError("{}: model.path is not the model that {} began with, which the KL term needs", config.source,
                     config.run.dir);
  }
  return start;
}

}  // namespace

CheckpointState state_for(const Checkpoint& checkpoint, const RunConfig& config) {
  CheckpointState state = checkpoint.read_state();
  if (!config.run.deterministic || is_supervised_learning(config)) state.older_versions.clear();
  if (is_supervised_learning(config)) state.unscored_versions.clear();
  std::erase_if(state.unscored_versions, [&](std::int64_t version) { return !is_validated(config, version); });
  return state;
}

TensorSources StartTensors::for_trainer(const RunConfig& config, const ModelSpec& spec, std::int64_t rank,
                                        const ModelSpec* critic_spec) const {
  const Share share = Mesh(config.trainer, rank).share();
  TensorSources all = pieces_of(spec, original, share.with_rows(share.frozen_rows));
  for (TensorSource& tensor : all) tensor.name.insert(0, copies_reference(config) ? reference_prefix : "");
  for (const TensorSources* tensors : {&trained, &moments}) {
    std::ranges::move(pieces_of(spec, *tensors, share), std::back_inserter(all));
  }
  if (critic_spec != nullptr) std::ranges::move(pieces_of(*critic_spec, critic, share), std::back_inserter(all));
  return all;
}

std::string StartTensors::base_dtype(const RunConfig& config) const {
  if (config.model.dtype == "bfloat16") return "BF16";
  const bool is_mixed = std::ranges::any_of(original, [&](const TensorInfo& tensor) {
    return tensor.dtype != original.front().dtype && !stays_float32(tensor.name);
  });
  return original.empty() || is_mixed ? "F32" : original.front().dtype;
}

std::pair<Model, StartTensors> open_start(const RunConfig& config, const std::optional<Checkpoint>& resume) {
  auto start = resume ? start_from(*resume, config) : start_anew(config);
  auto& [model, tensors] = start;
  model.chat_template = config.model.chat_template;
  model.template_arguments = config.model.template_arguments.text;
  // Frozen weights are held in the type that they compute in, and a relay has to give back the bytes that it got.
  tensors.original = cast(tensors.original, tensors.base_dtype(config));
  return start;
}

Model open_any_model(const std::string& name, const std::string& revision) {
  ModelConfig settings;
  settings.revision = revision;
  settings.config_overrides.text = classifier_overrides;
  if (Model model = open_named_model(name, settings); has_score_tensor(model)) return with_value_head(std::move(model));
  settings.config_overrides = {};
  return open_named_model(name, settings);
}

Model open_critic(const RunConfig& config, const std::optional<Checkpoint>& resume, StartTensors& tensors) {
  const auto open = [&](const Checkpoint* stored) {
    Model critic = stored != nullptr            ? open_any_model(stored->folder, "")
                   : config.critic.path.empty() ? open_original(config)
                                                : open_any_model(config.critic.path, config.critic.revision);
    if (!critic.spec.has_value_head) critic = with_value_head(std::move(critic));
    tensors.critic = cast(std::exchange(critic.weights, {}), "F32");
    if (stored != nullptr)
      std::ranges::move(stored->open_moments(critic.spec, moment_prefixes(config.trainer)),
                        std::back_inserter(tensors.critic));
    for (TensorSource& tensor : tensors.critic) tensor.name.insert(0, critic_prefix);
    return critic;
  };
  if (!resume || !fs::exists(resume->critic().folder)) return open(nullptr);
  const Checkpoint stored = resume->critic();
  return resume->reading([&] { return open(&stored); });
}

void restore_base(const RunConfig& config, bool has_lock) try {
  if (!keeps_original(config) || !has_damaged_base(config.run.dir)) return;
  const std::optional<File> lock = has_lock ? std::nullopt : std::optional(lock_run_folder(config.run.dir));
  // An older checkpoint may have the small files, which a run can change.
  for (const Checkpoint& other : list_checkpoints(config.run.dir)) mend_bases(config.run.dir, other.base_folder());
  if (!has_damaged_base(config.run.dir)) return;
  auto [model, tensors] = open_start(config, std::nullopt);
  const PartialFolder fresh(checkpoints_folder(config.run.dir) / "base");
  write_base_settings(fresh.path(), model, tensors.base_dtype(config));
  tensors.original.insert(tensors.original.end(), model.carried.begin(), model.carried.end());
  write_safetensors(fresh.path() / weights_name, tensors.original);
  mend_bases(config.run.dir, fresh.path());
} catch (const InputError&) {
  // Making the plan then names the damage.
  return;
}

Model open_named_model(const std::string& name, const ModelConfig& settings) {
  Model model = open_stack(locate_model(name, settings.revision), settings, {});
  model.template_arguments = settings.template_arguments.text;
  return model;
}

fs::path locate_base_model(const fs::path& adapter) {
  const auto [name, revision] = base_model_of(adapter);
  return locate_model(name, fs::is_directory(name) ? "" : revision);
}

std::string commit_of(const ModelConfig& settings) {
  if (fs::exists(settings.path) || !is_hub_name(settings.path)) return "";
  return cached_commit(settings.path, HubOptions::from_environment(), settings.revision);
}

fs::path locate_model(const std::string& name, const std::string& revision) {
  if (fs::is_directory(name) && !revision.empty()) {
    throw InputError(
        "a revision is for a model on the hub, and {} is a folder. Remove model.revision, or that key of its section",
        name);
  }
  if (fs::is_directory(name)) return name;
  if (fs::exists(name)) throw InputError("the model {} is a file. Give the folder that holds config.json", name);
  if (!is_hub_name(name)) throw InputError("the model folder {} does not exist. Check the path", name);
  try {
    return fetch_model(name, HubOptions::from_environment(), show_downloads(), revision);
  } catch (const InputError& error) {
    throw InputError("there is no folder {}, so it is taken for a name on the hub: {}", name, error.what());
  }
}

}  // namespace troupe
