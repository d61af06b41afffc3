#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include <fmt/ranges.h>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/model_files.hpp>
#include <troupe/models/config_overrides.hpp>
#include <troupe/models/family.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_end_tokens = 1024;

bool is_there(const fs::path& path) {
  std::error_code error;
  const bool there = fs::exists(path, error);
  if (error) throw InputError("cannot read {}: {}. Check the path", path.string(), error.message());
  return there;
}

Json read_if_present(const fs::path& path) { return is_there(path) ? read_json_object(path) : Json::object(); }

/// The system would end a name at a NUL.
bool is_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         std::ranges::none_of(name, [](unsigned char byte) { return byte == '/' || byte < ' '; });
}

/// It may be a link to anywhere, as each file in the hub's cache is. Opening a pipe would wait for ever.
std::map<std::string, TensorSource> open_weights_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw InputError("{} is not a file. Copy or download it again", path.string());
  return open_safetensors(path);
}

std::map<std::string, TensorSource> open_shards(const fs::path& index_path) {
  const Json index = read_json_object(index_path);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    throw InputError("{} has no \"weight_map\" object. Copy or download it again", index_path.string());
  }
  std::map<std::string, std::map<std::string, TensorSource>> shards;
  std::map<std::string, TensorSource> tensors;
  std::size_t in_shards = 0;
  for (const auto& [name, entry] : index["weight_map"].items()) {
    const std::string file = entry.is_string() ? entry.get<std::string>() : "";
    if (!is_file_name(file)) {
      throw InputError("{}: the shard of {} must be the name of a file in the same folder", index_path.string(), name);
    }
    const fs::path path = index_path.parent_path() / file;
    if (!shards.contains(file)) {
      if (!is_there(path)) throw InputError("the shard {} is missing. Copy or download it", path.string());
      in_shards += shards.emplace(file, open_weights_file(path)).first->second.size();
      if (in_shards > max_tensors) {
        throw InputError("{}: the shards have over {} tensors. Check the files", index_path.string(), max_tensors);
      }
    }
    const auto found = shards[file].find(name);
    if (found == shards[file].end()) {
      throw InputError("{} lacks the tensor {}, which the index puts there. Copy or download both again", path.string(),
                       name);
    }
    tensors.emplace(name, found->second);
  }
  return tensors;
}

std::map<std::string, TensorSource> open_tensors(const fs::path& folder) {
  // Beside an index, a model.safetensors is left over from an earlier save.
  if (const auto index = folder / "model.safetensors.index.json"; is_there(index)) return open_shards(index);
  if (const auto single = folder / "model.safetensors"; is_there(single)) return open_weights_file(single);
  throw InputError("{} has no model.safetensors or model.safetensors.index.json. Save the model as safetensors",
                   folder.string());
}

/// Finds each tensor of `spec`, and gives `spec` the names that the files use.
TensorSources select_weights(const fs::path& folder, ModelSpec& spec) {
  auto tensors = open_tensors(folder);
  const bool prefixed =
      std::ranges::any_of(tensors, [&](const auto& entry) { return entry.first.starts_with(spec.base_prefix); });
  TensorSources selected;
  for (WeightSpec& weight : spec.weights) {
    if (!prefixed && weight.name.starts_with(spec.base_prefix)) weight.name.erase(0, spec.base_prefix.size());
    const auto found = tensors.find(weight.name);
    if (found == tensors.end()) {
      throw InputError("{}: the weights lack the tensor {}. Check that config.json belongs to them", folder.string(),
                       weight.name);
    }
    const TensorSource& tensor = found->second;
    if (tensor.shape != weight.shape) {
      throw InputError(
          "{}: the tensor {} has the shape {}, but config.json asks for {}. Check that they belong together",
          folder.string(), weight.name, tensor.shape, weight.shape);
    }
    if (tensor.dtype != "F32" && tensor.dtype != "BF16" && tensor.dtype != "F16") {
      throw InputError("{}: the tensor {} is {}. Save it as F32, BF16 or F16", folder.string(), weight.name,
                       tensor.dtype);
    }
    selected.push_back(tensor);
    tensors.erase(found);
  }
  // Files may also hold buffers, other heads and a spare copy of a tied one. Any other weight would be silently left
  // out.
  for (const auto& [name, tensor] : tensors) {
    const bool buffer = name.ends_with("inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".masked_bias");
    if (buffer || name == "lm_head.weight" || (prefixed && !name.starts_with(spec.base_prefix))) continue;
    throw InputError("{}: config.json has no place for the tensor {}. Check that it belongs to these weights",
                     folder.string(), name);
  }
  return selected;
}

std::vector<std::int32_t> read_end_tokens(const fs::path& folder, const Json& config, const Tokenizer& tokenizer) {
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
  Json token = read_if_present(folder / "tokenizer_config.json").value("eos_token", Json());
  if (token.is_object()) token = token.value("content", Json());
  if (token.is_string()) {
    if (const auto id = tokenizer.find(token.get<std::string>())) add(*id);
  }
  return ids;
}

}  // namespace

Model open_model(const fs::path& folder, bool with_weights, std::string_view config_overrides) {
  for (const char* name : {"config.json", "tokenizer.json"}) {
    if (!is_there(folder / name)) {
      throw InputError("{} has no {}. Give a folder that transformers' save_pretrained wrote, for model and tokenizer",
                       folder.string(), name);
    }
  }
  const Json config = read_json_object(folder / "config.json");
  Model model{folder, read_overridden_spec(config, config_overrides, folder / "config.json"),
              Tokenizer::from_file(folder / "tokenizer.json")};
  model.config_overrides = config_overrides;
  model.end_tokens = read_end_tokens(folder, overridden(config, config_overrides), model.tokenizer);
  if (with_weights) model.weights = select_weights(folder, model.spec);
  return model;
}

ModelText text_of(const Model& model) {
  ModelText text{to_text(overridden(read_json_object(model.folder / "config.json"), model.config_overrides)),
                 read_bounded(model.folder / "tokenizer.json", max_json_bytes),
                 {},
                 model.end_tokens};
  for (const WeightSpec& weight : model.spec.weights) text.weight_names.push_back(weight.name);
  return text;
}

Model model_from(const ModelText& text) {
  Model model{"", read_spec(parse_json_object(text.config, "config.json"), "config.json"),
              Tokenizer::from_json(text.tokenizer, "tokenizer.json"), text.end_tokens};
  for (std::size_t i = 0; i < model.spec.weights.size(); ++i) model.spec.weights[i].name = text.weight_names.at(i);
  return model;
}

void write_model_settings(const fs::path& folder, const fs::path& original, const std::string& dtype,
                          std::string_view config_overrides) {
  fs::create_directories(folder);
  Json config = overridden(read_json_object(original / "config.json"), config_overrides);
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  config["dtype"] = dtype;
  write_json(folder / "config.json", config);
  const auto copy = [&](const char* name) {
    if (!is_there(original / name)) return;
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, read_bounded(original / name, max_json_bytes));
  };
  std::ranges::for_each(text_files, copy);
  std::ranges::for_each(foreign_text_files, copy);
}

}  // namespace troupe
