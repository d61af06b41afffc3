#include <algorithm>
#include <ranges>
#include <utility>

#include <troupe/io/text/special_tokens.hpp>
#include <troupe/models/families/config_overrides.hpp>
#include <troupe/models/families/family.hpp>
#include <troupe/models/model_folder.hpp>
#include <troupe/models/weight_files.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_end_tokens = 1024;

std::vector<std::int32_t> read_end_tokens(const fs::path& folder, const Json& config, const Model& model) {
  std::vector<std::int32_t> ids;
  const auto add = [&](std::int32_t id) {
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
    if (ids.size() > max_end_tokens) {
      throw InputError("{}: eos_token_id lists over {} tokens. Check the files", folder.string(), max_end_tokens);
    }
  };
  for (const Json& file : {config, language_settings(config), model.files.object("generation_config.json")}) {
    // Iterating over one number visits that number.
    for (const Json& id : file.value("eos_token_id", Json())) {
      // A larger id is never sampled, and must not wrap around to one that is.
      if (id.is_number_unsigned() && std::in_range<std::int32_t>(id.get<std::uint64_t>())) add(id);
    }
  }
  if (const Json token = named_tokens(model.files).value("eos_token", Json()); token.is_string()) {
    if (const auto id = model.tokenizer.find(token.get<std::string>())) add(*id);
  }
  return ids;
}

/// transformers builds these classes' tokenizers anew, with this setting in place of tokenizer.json's.
void check_prefix_space(const Model& model) {
  const Json config = model.files.object("tokenizer_config.json");
  const std::string name = to_text(config.value("tokenizer_class", Json()));
  if (config.value("add_prefix_space", Json()) != true || !(name.starts_with("\"GPT2") || name.starts_with("\"Qwen")))
    return;
  if (model.tokenizer.decode(model.tokenizer.encode("a", false), false).starts_with(' ')) return;
  throw InputError(
      "{}: tokenizer_config.json sets add_prefix_space, and tokenizer.json does not. Save the tokenizer again",
      model.files.folder().string());
}

}  // namespace

Model open_model(const fs::path& folder, bool with_weights, std::string_view config_overrides,
                 const std::vector<fs::path>& adapters) {
  const fs::path config_file = folder / "config.json";
  const auto lacks = [&](const char* name) {
    return InputError("{} has no {}. Give a folder that transformers' save_pretrained wrote, for model and tokenizer",
                      folder.string(), name);
  };
  if (!is_there(config_file)) throw lacks("config.json");
  ModelFiles files(folder);
  for (const fs::path& adapter : std::views::reverse(adapters)) files.overlay(ModelFiles(adapter));
  const std::string* tokenizer_text = files.find("tokenizer.json");
  if (tokenizer_text == nullptr) throw lacks("tokenizer.json");
  Json config = read_json_object(config_file);
  // This stays outside the braces below, because GCC 14 destroys the base class twice if one of these throws there.
  ModelSpec spec = read_overridden_spec(config, config_overrides, config_file);
  Tokenizer tokenizer =
      Tokenizer::from_json(*tokenizer_text, (files.folder() / "tokenizer.json").string(), declared_tokens(files));
  Model model{{std::move(files)}, std::move(spec), std::move(tokenizer)};
  check_prefix_space(model);
  config = overridden(std::move(config), config_overrides);
  model.end_tokens = read_end_tokens(folder, config, model);
  if (with_weights) {
    NamedTensors tensors = open_tensors(folder);
    if (has_own_output_layer(tensors, model.spec)) {
      set_everywhere(config, "tie_word_embeddings", false);
      model.spec = read_spec(config, config_file);
    }
    model.weights = take_weights(tensors, folder, model.spec);
    for (auto& [name, tensor] : tensors) model.carried.push_back(std::move(tensor));
  }
  model.config = to_text(config);
  return model;
}

ModelText text_of(const Model& model) {
  ModelText text{model.config, {}, {}, model.end_tokens, model.spec.has_value_head, model.spec.has_tensor_per_expert};
  for (const char* name : text_files) {
    if (const std::string* bytes = model.files.find(name)) text.files.push_back({name, *bytes});
  }
  if (const std::string* bytes = model.files.find("added_tokens.json"))
    text.files.push_back({"added_tokens.json", *bytes});
  for (const WeightSpec& weight : model.spec.weights) text.weight_names.push_back(weight.name);
  return text;
}

ModelSpec spec_from(const ModelText& text) {
  ModelSpec spec = read_spec(parse_json_object(text.config, "config.json"), "config.json");
  if (text.has_tensor_per_expert) spec.use_tensor_per_expert();
  if (text.has_value_head) add_value_head(spec);
  for (std::size_t i = 0; i < spec.weights.size(); ++i) spec.weights[i].name = text.weight_names.at(i);
  return spec;
}

Model model_from(const ModelText& text) {
  ModelFiles files;
  for (const auto& [name, bytes] : text.files) files.put(name, bytes);
  ensure(files.find("tokenizer.json") != nullptr, "a model's text has its tokenizer");
  ModelSpec spec = spec_from(text);
  Tokenizer tokenizer = Tokenizer::from_json(*files.find("tokenizer.json"), "tokenizer.json", declared_tokens(files));
  return {{std::move(files), text.config, text.end_tokens}, std::move(spec), std::move(tokenizer)};
}

void write_text_files(const fs::path& folder, const ModelSettings& settings) {
  for (const auto& [name, bytes] : settings.files.by_name()) {
    if ((name.ends_with(".jinja") || name == "chat_template.json") && !settings.chat_template.empty()) continue;
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, *bytes);
  }
  if (!settings.chat_template.empty()) write_file(folder / "chat_template.jinja", settings.chat_template);

  // generate() in transformers stops only at the ids of this file, or without the file at those of config.json.
  const std::string name = "generation_config.json";
  Json generation = settings.files.object(name);
  const Json listed =
      (settings.files.find(name) != nullptr ? generation : parse_json_object(settings.config, "config.json"))
          .value("eos_token_id", Json());
  const auto is_listed = [&](std::int32_t id) { return std::ranges::count(listed, Json(id)) > 0; };
  if (std::ranges::all_of(settings.end_tokens, is_listed)) return;
  generation["eos_token_id"] = settings.end_tokens;
  write_json(folder / name, generation);
}

void write_model_settings(const fs::path& folder, const ModelSettings& settings, const std::string& dtype) {
  fs::create_directories(folder);
  Json config = parse_json_object(settings.config, "config.json");
  if (config.contains("torch_dtype") || language_settings(config).contains("torch_dtype"))
    set_everywhere(config, "torch_dtype", dtype);
  set_everywhere(config, "dtype", dtype);
  write_json(folder / "config.json", config);
  write_text_files(folder, settings);
}

}  // namespace troupe
