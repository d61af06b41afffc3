#include <cmath>

#include <troupe/models/adapters.hpp>
#include <troupe/models/expert_adapters.hpp>
#include <troupe/models/families/family.hpp>
#include <troupe/models/peft_folder.hpp>
#include <troupe/models/weight_files.hpp>

namespace troupe {
namespace {

/// Refuses the settings with which PEFT computes something else than W + scale * B * A from an adapter's two matrices.
void refuse_variants(const Json& config, const ConfigReader& reader) {
  if (reader.text("peft_type", "") != "LORA") reader.refuse("peft_type", R"("LORA")");
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "alpha_pattern", "rank_pattern", "layer_replication",
                          "alora_invocation_tokens", "arrow_config"}) {
    const Json value = config.value(key, Json());
    if (!value.empty() && value != false) reader.refuse(key, "plain LoRA. Merge this adapter with PEFT first");
  }
  // PiSSA and its like take the adapter's first value off the base model.
  const Json start = config.value("init_lora_weights", Json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    reader.refuse("init_lora_weights",
                  "a start that leaves the base model as it is. Merge this adapter with PEFT first");
  }
}

}  // namespace

bool has_adapter(const fs::path& folder) { return is_there(folder / adapter_settings_name); }

std::pair<std::string, std::string> base_model_of(const fs::path& folder) {
  const Json config = read_json_object(folder / adapter_settings_name);
  const ConfigReader reader(config, folder / adapter_settings_name);
  std::string name = reader.text("base_model_name_or_path", "");
  if (name.empty()) reader.refuse("base_model_name_or_path", "the base model's folder, or its name on the hub");
  return {name, reader.text("revision", "")};
}

TensorSources merge_adapter(const Model& base, const fs::path& folder) {
  const Json config = read_json_object(folder / adapter_settings_name);
  const ConfigReader reader(config, folder / adapter_settings_name);
  refuse_variants(config, reader);
  const std::int64_t rank = reader.size("r", 8);
  const double alpha = reader.number("lora_alpha", 8) * (reader.flag("use_rslora", false) ? std::sqrt(rank) : 1);
  const ModelSpec spec = with_adapters(base.spec, {rank, alpha}, "the adapter");

  const fs::path file = folder / "adapter_model.safetensors";
  if (!fs::is_regular_file(file)) throw InputError("{} is missing. Save the adapter as safetensors", file.string());
  NamedTensors stored;
  // An adapter for the language model alone fits the model that also has a vision tower, and the other way round.
  for (auto& [name, tensor] : open_safetensors(file)) {
    tensor.name = name;
    for (const std::string& prefix : spec.prefixes) {
      const std::string layers = "base_model.model." + prefix + "layers.";
      if (name.starts_with(layers))
        tensor.name = "base_model.model." + spec.prefixes.front() + "layers." + name.substr(layers.size());
    }
    stored.emplace(tensor.name, tensor);
  }
  TensorSources adapters;
  // Each projection has its two matrices in a row, after the weights of the base.
  for (std::size_t i = base.spec.weights.size(); i < spec.weights.size(); i += 2) {
    if (!stored.contains(spec.weights[i].name) && !stored.contains(spec.weights[i + 1].name)) continue;
    for (const WeightSpec& weight : std::span(spec.weights).subspan(i, 2)) {
      auto found = stored.extract(weight.name);
      if (found) found.mapped() = as_troupe_has_it(found.mapped(), weight.shape);
      if (found.empty() || found.mapped().shape != weight.shape || element_bytes(found.mapped().dtype) == 0) {
        throw InputError(
            "{} lacks {}, in the shape that its r and the base model ask for. Check that they belong together",
            file.string(), weight.name);
      }
      adapters.push_back(std::move(found.mapped()));
    }
  }
  if (!stored.empty()) {
    throw InputError("{} has {}, which is no LoRA matrix of a layer's projection. Merge this adapter with PEFT first",
                     file.string(), stored.begin()->first);
  }
  return merged(spec, base.weights, adapters);
}

}  // namespace troupe
