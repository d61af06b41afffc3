#include <algorithm>

#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/partial_folder.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/expert_adapters.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

// This is an exported model's copy of state.json, which is written last.
constexpr std::string_view origin_name = "troupe_state.json";

/// Where `out` holds the same step as `fresh`, a file of text that differs may be the user's own edit, and is kept.
void keep_edits(const fs::path& out, const fs::path& fresh) {
  const auto differs = [&](const fs::path& name) { return read_file(out / name) != read_file(fresh / name); };
  if (!fs::is_regular_file(out / origin_name) || differs(origin_name)) return;
  for (const fs::path& file : fs::directory_iterator(fresh)) {
    const fs::path name = file.filename();
    if (name == weights_name || !fs::is_regular_file(out / name) || !differs(name)) continue;
    // The settings for generation are the user's to edit, since they are no part of the trained model.
    const bool stays = name == "generation_config.json" && Json::accept(read_file(out / name));
    fs::copy_file(out / name, stays ? file : (out / name) += ".changed", fs::copy_options::overwrite_existing);
  }
}

/// Has `write` fill a folder, which then becomes `out` or, if that exists, is emptied into it.
void write_folder(const fs::path& out, const std::function<void(const fs::path&)>& write) {
  const bool exists = fs::exists(out);
  // The draft goes inside a folder that exists, since that may be on a file system of its own.
  PartialFolder partial(exists ? out / "model" : out);
  write(partial.path());
  if (!exists) return partial.commit();
  std::vector<fs::path> files(fs::directory_iterator(partial.path()), {});
  std::ranges::partition(files, [](const fs::path& file) { return file.filename() != origin_name; });
  for (const fs::path& file : files) {
    // A folder cannot be renamed over one that has files.
    if (fs::is_directory(file)) fs::remove_all(out / file.filename());
    rename_durably(file, out / file.filename());
  }
}

}  // namespace

void Checkpoint::export_to(const fs::path& out, const std::string& dtype) const {
  const std::string origin = read_file(folder / "state.json");
  auto [model, tensors] = open();
  if (model.spec.has_adapters()) tensors.trained = merged(model.spec, tensors.original, tensors.trained);
  TensorSources weights = cast(std::move(tensors.trained), safetensors_dtype(dtype));
  weights.insert(weights.end(), model.carried.begin(), model.carried.end());
  write_folder(out, [&](const fs::path& partial) {
    write_model_settings(partial, model, dtype);
    write_safetensors(partial / weights_name, weights);
    write_file(partial / origin_name, origin);
    keep_edits(out, partial);
  });
}

void Checkpoint::export_adapter_to(const fs::path& out) const {
  auto [model, tensors] = open();
  std::ranges::transform(tensors.trained, tensors.trained.begin(), as_peft_has_it);
  Json settings = read_json_object(adapter_folder() / adapter_settings_name);
  const ModelConfig named = read_run_file(settings_file()).model;
  const bool brings_base = settings["base_model_name_or_path"] != named.path || !named.config_overrides.text.empty();
  if (brings_base) settings["base_model_name_or_path"] = out / "base";
  write_folder(out, [&](const fs::path& partial) {
    write_json(partial / adapter_settings_name, settings);
    write_safetensors(partial / adapter_name, tensors.trained);
    write_text_files(partial, model);
    if (brings_base) fs::copy(base_folder(), partial / "base", fs::copy_options::recursive);
  });
}

}  // namespace troupe
