#include <algorithm>
#include <utility>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/model_files.hpp>
#include <troupe/io/text/special_tokens.hpp>
#include <troupe/models/config_overrides.hpp>
#include <troupe/models/family.hpp>
#include <troupe/models/model_folder.hpp>
#include <troupe/models/weight_files.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_end_tokens = 1024;

Json read_if_present(const fs::path& path) { return is_there(path) ? read_json_object(path) : Json::object(); }

std::vector<std::int32_t> read_end_tokens(const fs::path& folder, const Json& config, const Model& model) {
  std::vector<std::int32_t> ids;
  const auto add = [&](std::int32_t id) {
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
    if (ids.size() > max_end_tokens) {
      throw InputError("{}: eos_token_id lists over {} tokens. Check the files", folder.string(), max_end_tokens);
    }
  };
  for (const Json& file : {config, read_if_present(folder / "generation_config.json")}) {
    // Iterating over one number visits that number.
    for (const Json& id : file.value("eos_token_id", Json())) {
      // A larger id is never sampled, and must not wrap around to one that is.
      if (id.is_number_unsigned() && std::in_range<std::int32_t>(id.get<std::uint64_t>())) add(id);
    }
  }
  if (const Json token = named_tokens(model.folder).value("eos_token", Json()); token.is_string()) {
    if (const auto id = model.tokenizer.find(token.get<std::string>())) add(*id);
  }
  return ids;
}

/// generate() in transformers stops only at the ids of this file, or without the file at those of config.json.
void write_end_tokens(const fs::path& path, const Json& config, const std::vector<std::int32_t>& end_tokens) {
  Json file = read_if_present(path);
  const Json listed = (is_there(path) ? file : config).value("eos_token_id", Json());
  const auto is_listed = [&](std::int32_t id) { return std::ranges::count(listed, Json(id)) > 0; };
  if (std::ranges::all_of(end_tokens, is_listed)) return;
  file["eos_token_id"] = end_tokens;
  write_json(path, file);
}

}  // namespace

Model open_model(const fs::path& folder, bool with_weights, std::string_view config_overrides,
                 const fs::path& text_folder) {
  const fs::path config_file = folder / "config.json";
  const fs::path tokenizer_file = (text_folder.empty() ? folder : text_folder) / "tokenizer.json";
  for (const fs::path& file : {config_file, tokenizer_file}) {
    if (is_there(file)) continue;
    throw InputError("{} has no {}. Give a folder that transformers' save_pretrained wrote, for model and tokenizer",
                     file.parent_path().string(), file.filename().string());
  }
  Json config = read_json_object(config_file);
  // Not within the braces below: if one of these throws there, GCC 14 destroys the base class twice.
  ModelSpec spec = read_overridden_spec(config, config_overrides, config_file);
  Tokenizer tokenizer = Tokenizer::from_file(tokenizer_file, declared_tokens(tokenizer_file.parent_path()));
  Model model{{tokenizer_file.parent_path()}, std::move(spec), std::move(tokenizer)};
  config = overridden(std::move(config), config_overrides);
  model.end_tokens = read_end_tokens(folder, config, model);
  if (with_weights) {
    NamedTensors tensors = open_tensors(folder);
    if (has_own_output_layer(tensors, model.spec)) {
      config["tie_word_embeddings"] = false;
      model.spec = read_spec(config, config_file);
    }
    model.weights = select_weights(std::move(tensors), folder, model.spec);
  }
  model.config = to_text(config);
  return model;
}

ModelText text_of(const Model& model) {
  ModelText text{model.config,
                 read_bounded(model.folder / "tokenizer.json", max_json_bytes),
                 declared_tokens(model.folder),
                 {},
                 model.end_tokens};
  for (const WeightSpec& weight : model.spec.weights) text.weight_names.push_back(weight.name);
  return text;
}

Model model_from(const ModelText& text) {
  ModelSpec spec = read_spec(parse_json_object(text.config, "config.json"), "config.json");
  Tokenizer tokenizer = Tokenizer::from_json(text.tokenizer, "tokenizer.json", text.declared_tokens);
  Model model{{"", text.config, text.end_tokens}, std::move(spec), std::move(tokenizer)};
  for (std::size_t i = 0; i < model.spec.weights.size(); ++i) model.spec.weights[i].name = text.weight_names.at(i);
  return model;
}

void write_model_settings(const fs::path& folder, const ModelSettings& settings, const std::string& dtype) {
  fs::create_directories(folder);
  Json config = parse_json_object(settings.config, "config.json");
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  config["dtype"] = dtype;
  write_json(folder / "config.json", config);
  const auto copy = [&](std::string_view name) {
    if (!is_there(settings.folder / name) || (name.ends_with(".jinja") && !settings.chat_template.empty())) return;
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, read_bounded(settings.folder / name, max_json_bytes));
  };
  std::ranges::for_each(text_files, copy);
  std::ranges::for_each(foreign_text_files, copy);
  if (!settings.chat_template.empty()) write_file(folder / "chat_template.jinja", settings.chat_template);
  write_end_tokens(folder / "generation_config.json", config, settings.end_tokens);
}

}  // namespace troupe
