#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/run/setup.hpp>
#include <troupe/engine/run/start.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/net/hub.hpp>
#include <troupe/models/peft_folder.hpp>
#include <troupe/models/random_weights.hpp>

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
  Model model =
      fs::exists(folder / "config.json") ? open() : open_stack(locate_model(base_model_of(folder)), settings, above);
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
    for (const std::int64_t version : checkpoint.read_state().older_versions) {
      if (config.run.deterministic) all.older[version] = checkpoint.open_version(model.spec, version);
    }
    return std::pair(std::move(model), std::move(all));
  });
  auto& [original, trained, moments, older] = start.second;
  if (!copies_reference(config)) return start;
  // A KL term that is new.
  if (original.empty()) original = open_original(config).weights;
  const auto same = [](const TensorInfo& a, const TensorInfo& b) { return a.name == b.name && a.shape == b.shape; };
  if (!std::ranges::equal(original, trained, same)) {
    throw InputError("{}: model.path is not the model that {} began with, which the KL term needs", config.source,
                     config.run.dir);
  }
  return start;
}

}  // namespace

TensorSources StartTensors::for_trainer(const RunConfig& config, const ModelSpec& spec, std::int64_t rank) const {
  const Share share = Mesh(config.trainer, rank).share();
  // Frozen weights are held in the type that they compute in, and a relay has to give back the bytes that it got.
  const TensorSources frozen = config.model.dtype == "bfloat16" ? cast(original, "BF16") : original;
  TensorSources all = pieces_of(spec, frozen, share.part, share.frozen_rows);
  for (TensorSource& tensor : all) tensor.name.insert(0, copies_reference(config) ? reference_prefix : "");
  for (const TensorSources* tensors : {&trained, &moments}) {
    std::ranges::move(pieces_of(spec, *tensors, share.part, share.trained_rows), std::back_inserter(all));
  }
  return all;
}

std::pair<Model, StartTensors> open_start(const RunConfig& config, const std::optional<Checkpoint>& resume) {
  auto start = resume ? start_from(*resume, config) : start_anew(config);
  start.first.chat_template = config.model.chat_template;
  start.first.template_arguments = config.model.template_arguments.text;
  return start;
}

Model open_named_model(const std::string& name, const ModelConfig& settings) {
  Model model = open_stack(locate_model(name), settings, {});
  model.template_arguments = settings.template_arguments.text;
  return model;
}

fs::path locate_model(const std::string& name) {
  if (fs::is_directory(name)) return name;
  if (fs::exists(name)) throw InputError("the model {} is a file. Give the folder that holds config.json", name);
  if (!is_hub_name(name)) throw InputError("the model folder {} does not exist. Check the path", name);
  try {
    return fetch_model(name, HubOptions::from_environment(), show_downloads());
  } catch (const InputError& error) {
    throw InputError("there is no folder {}, so it is taken for a name on the hub: {}", name, error.what());
  }
}

}  // namespace troupe
