#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/models/weight_files.hpp>

namespace troupe {
namespace {

/// The system would end a name at a NUL.
bool is_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         std::ranges::none_of(name, [](unsigned char byte) { return byte == '/' || byte < ' '; });
}

/// It may be a link to anywhere, as each file in the hub's cache is. Opening a pipe would wait for ever.
NamedTensors open_weights_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw InputError("{} is not a file. Copy or download it again", path.string());
  return open_safetensors(path);
}

NamedTensors open_shards(const fs::path& index_path) {
  const nlohmann::json index = parse_sorted_json(read_bounded(index_path, max_json_bytes), index_path.string());
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    throw InputError("{} has no \"weight_map\" object. Copy or download it again", index_path.string());
  }
  std::map<std::string, NamedTensors> shards;
  NamedTensors tensors;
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

bool have_same_bytes(const TensorSource& first, const TensorSource& second) {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  constexpr std::size_t piece = 1 << 20;
  std::vector<std::byte> one, other;
  for (std::size_t offset = 0; offset < first.bytes && one == other; offset += piece) {
    one.resize(std::min(piece, first.bytes - offset));
    other.resize(one.size());
    first.read(offset, one);
    second.read(offset, other);
  }
  return one == other;
}

/// Returns the longest of the spec's prefixes that the files use, or none.
std::string prefix_in(const NamedTensors& tensors, const ModelSpec& spec) {
  std::string found;
  for (const std::string& prefix : spec.prefixes) {
    const auto first = tensors.lower_bound(prefix);
    if (first != tensors.end() && first->first.starts_with(prefix) && prefix.size() > found.size()) found = prefix;
  }
  return found;
}

std::string name_in_files(const std::string& name, const ModelSpec& spec, const std::string& prefix) {
  const std::string& own = spec.prefixes.front();
  if (name.starts_with(own)) return prefix + name.substr(own.size());
  // The output layer lies beside the "model." that has the rest.
  return (prefix.ends_with(".model.") ? prefix.substr(0, prefix.rfind("model.")) : "") + name;
}

std::string output_name(const ModelSpec& spec, const std::string& prefix) {
  return name_in_files("lm_head.weight", spec, prefix);
}

bool has_tensor_per_expert(const NamedTensors& tensors, const ModelSpec& spec, const std::string& prefix) {
  // Fewer tensors cannot be such a model, whose list would be long to make.
  if (std::ssize(tensors) < spec.routing.layers * spec.routing.experts) return false;
  return std::ranges::any_of(spec.weights, [&](const WeightSpec& weight) {
    return spec.parameters[weight.parameter].experts > 0 &&
           tensors.contains(name_in_files(weight.module + ".0.down_proj.weight", spec, prefix));
  });
}

}  // namespace

bool is_there(const fs::path& path) {
  std::error_code error;
  const bool there = fs::exists(path, error);
  if (error) throw InputError("cannot read {}: {}. Check the path", path.string(), error.message());
  return there;
}

NamedTensors open_tensors(const fs::path& folder) {
  // transformers has this order too, since a save in one file removes the old shards and leaves their index.
  if (const auto single = folder / "model.safetensors"; is_there(single)) return open_weights_file(single);
  if (const auto index = folder / "model.safetensors.index.json"; is_there(index)) return open_shards(index);
  throw InputError("{} has no model.safetensors or model.safetensors.index.json. Save the model as safetensors",
                   folder.string());
}

bool has_own_output_layer(const NamedTensors& tensors, const ModelSpec& spec) {
  const std::string prefix = prefix_in(tensors, spec);
  const auto head = tensors.find(output_name(spec, prefix));
  if (spec.embedding.tokens != spec.output || head == tensors.end()) return false;
  const auto embedding = tensors.find(
      name_in_files(std::ranges::find(spec.weights, spec.output, &WeightSpec::parameter)->name, spec, prefix));
  return embedding != tensors.end() && !have_same_bytes(embedding->second, head->second);
}

TensorSources take_weights(NamedTensors& tensors, const fs::path& folder, ModelSpec& spec) {
  const std::string prefix = prefix_in(tensors, spec);
  if (has_tensor_per_expert(tensors, spec, prefix)) spec.use_tensor_per_expert();
  TensorSources selected;
  for (WeightSpec& weight : spec.weights) {
    const bool is_old = !weight.old_name.empty() && tensors.contains(name_in_files(weight.old_name, spec, prefix));
    weight.name = name_in_files(is_old ? weight.old_name : weight.name, spec, prefix);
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
  // Buffers follow from the config, and a spare copy of a tied matrix would go stale.
  std::erase_if(tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool buffer = name.ends_with("inv_freq") || name.ends_with(".attn.bias") || name.ends_with(".masked_bias");
    return (buffer && name.starts_with(prefix)) || name == output_name(spec, prefix);
  });
  // DeepSeek and GLM number their layer for drafts after the model's own.
  const std::string drafts = fmt::format("{}layers.{}.", prefix, spec.layers.size());
  for (const auto& [name, tensor] : tensors) {
    if (!name.starts_with(prefix) && name.find("lm_head.") == std::string::npos) continue;
    if (name.starts_with(drafts) && tensors.contains(drafts + "eh_proj.weight")) continue;
    throw InputError("{}: config.json has no place for the tensor {}. Check that it belongs to these weights",
                     folder.string(), name);
  }
  return selected;
}

}  // namespace troupe
