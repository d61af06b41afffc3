#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/checkpoint.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/partial_folder.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

// An exported model's copy of state.json, which is written last.
constexpr std::string_view origin_name = "troupe_state.json";

bool holds_model(const fs::path& out, const std::string& origin, const std::string& dtype) {
  if (!fs::exists(out / origin_name) || !fs::exists(out / weights_name) || !fs::exists(out / "config.json"))
    return false;
  const Json config = Json::parse(read_file(out / "config.json"), nullptr, /*allow_exceptions=*/false);
  return read_file(out / origin_name) == origin && config.is_object() && config.value("dtype", Json()) == Json(dtype);
}

/// Has `write` fill a folder, which then becomes `out` or, if that exists, is emptied into it.
void write_folder(const fs::path& out, const std::function<void(const fs::path&)>& write) {
  const bool exists = fs::exists(out);
  // Inside a folder that exists, which may be on a file system of its own.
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
  if (holds_model(out, origin, dtype)) return;
  auto [model, tensors] = open();
  if (model.spec.has_adapters()) tensors.trained = merged(model.spec, tensors.original, tensors.trained);
  const TensorSources weights = cast(std::move(tensors.trained), safetensors_dtype(dtype));
  write_folder(out, [&](const fs::path& partial) {
    write_model_settings(partial, model, dtype);
    write_safetensors(partial / weights_name, weights);
    write_file(partial / origin_name, origin);
  });
}

void Checkpoint::export_adapter_to(const fs::path& out) const {
  const auto [model, tensors] = open();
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
