#include <map>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/models/family.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

// Each layer has entries in the spec, which is made before any weight is looked for.
constexpr std::int64_t max_layers = 4096;
// Sums of their bytes, with gradients and moments, stay far from overflow.
constexpr std::int64_t max_parameters = 10'000'000'000'000;

void check_parameter_count(const ModelSpec& spec, const std::string& source) {
  std::int64_t count = 0;
  for (const WeightSpec& weight : spec.weights) {
    count += weight.elements();
    if (count > max_parameters) {
      throw InputError("{}: the model has over {} parameters. Check its sizes", source, max_parameters);
    }
  }
}

/// `inputs` is 0 for a vector.
int add_parameter(ModelSpec& spec, Kind kind, const std::vector<Part>& parts, std::int64_t inputs, Split split,
                  bool input_major = false) {
  ensure(!input_major || parts.size() == 1, "each part of a parameter is one run of its elements");
  const auto shape = [&](std::int64_t outputs) {
    if (inputs == 0) return std::vector{outputs};
    return input_major ? std::vector{inputs, outputs} : std::vector{outputs, inputs};
  };
  const auto index = static_cast<int>(spec.parameters.size());
  ParameterSpec parameter{.kind = kind, .input_major = input_major};
  std::int64_t outputs = 0, first = 0;
  for (const Part& part : parts) {
    spec.weights.push_back(
        {part.module + (kind == Kind::bias ? ".bias" : ".weight"), shape(part.outputs), index, first});
    first += spec.weights.back().elements();
    outputs += part.outputs;
    if (split == Split::outputs)
      parameter.sections.insert(parameter.sections.end(), part.sections, part.outputs / part.sections);
  }
  parameter.shape = shape(outputs);
  if (split == Split::inputs) parameter.sections = {inputs};
  if (split != Split::none) parameter.split_axis = (split == Split::outputs) == input_major ? 1 : 0;
  spec.parameters.push_back(std::move(parameter));
  return index;
}

}  // namespace

Affine add_projection(ModelSpec& spec, const std::vector<Part>& parts, std::int64_t inputs, Split split, bool bias,
                      bool input_major) {
  return {
      add_parameter(spec, Kind::projection, parts, inputs, split, input_major),
      bias ? add_parameter(spec, Kind::bias, parts, 0, split == Split::outputs ? split : Split::none) : no_parameter};
}

Affine add_norm(ModelSpec& spec, const std::string& module, std::int64_t width) {
  const std::vector<Part> parts{{module, width}};
  return {add_parameter(spec, Kind::scale, parts, 0, Split::none),
          spec.norm == ModelSpec::Norm::layer ? add_parameter(spec, Kind::bias, parts, 0, Split::none) : no_parameter};
}

int add_table(ModelSpec& spec, const std::string& module, std::int64_t rows, Split split) {
  return add_parameter(spec, Kind::table, {{module, rows}}, spec.width, split);
}

void add_vocabulary(ModelSpec& spec, const std::string& embedding_module, bool tied) {
  const std::vector<Part> parts{{tied ? embedding_module : "lm_head", spec.vocabulary}};
  spec.output = add_projection(spec, parts, spec.width, Split::outputs, /*bias=*/false).weight;
  spec.embedding = tied ? spec.output : add_table(spec, embedding_module, spec.vocabulary, Split::outputs);
}

void read_windows(ModelSpec& spec, const ConfigReader& config, std::int64_t window,
                  const std::function<bool(std::int64_t layer)>& slides) {
  const bool listed = config.has("layer_types");
  const std::vector<bool> sliding =
      listed ? config.per_layer("layer_types", spec.layers.size(), "sliding_attention", "full_attention")
             : std::vector<bool>();
  if (window == no_window && std::ranges::any_of(sliding, [](bool one) { return one; })) {
    config.refuse("layer_types", R"("full_attention" for each layer, since no sliding window is set)");
  }
  for (std::int64_t i = 0; i < std::ssize(spec.layers); ++i) {
    if (listed ? sliding[i] : slides(i)) spec.layers[i].window = window;
  }
}

bool ConfigReader::has(const std::string& key) const {
  if (asked_ != nullptr) asked_->insert(key);
  return config_.contains(key) && !config_[key].is_null();
}

void ConfigReader::refuse(const std::string& key, std::string_view supported) const {
  throw InputError("{}: \"{}\" is {}; Troupe needs {}", source_, key,
                   has(key) ? to_text(config_[key]).substr(0, 200) : "missing", supported);
}

std::int64_t ConfigReader::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number_integer() || config_[key] < 1 || config_[key] > max_model_size) {
    refuse(key, fmt::format("a whole number from 1 to {}", max_model_size));
  }
  return config_[key];
}

std::int64_t ConfigReader::layers(const std::string& key) const {
  const std::int64_t count = size(key);
  if (count > max_layers) refuse(key, fmt::format("a whole number from 1 to {}", max_layers));
  return count;
}

std::int64_t ConfigReader::count(const std::string& key, std::int64_t fallback) const {
  return has(key) && config_[key] == 0 ? 0 : size(key, fallback);
}

std::int64_t ConfigReader::window(std::int64_t fallback) const {
  return is_null("sliding_window") ? no_window : size("sliding_window", fallback);
}

std::vector<bool> ConfigReader::per_layer(const std::string& key, std::size_t layers, const Json& on,
                                          const Json& off) const {
  const auto fits = [&](const Json& entry) { return entry == on || entry == off; };
  if (!has(key) || !config_[key].is_array() || config_[key].size() != layers ||
      !std::ranges::all_of(config_[key], fits)) {
    refuse(key, fmt::format("a list with {} or {} for each of the {} layers", to_text(on), to_text(off), layers));
  }
  std::vector<bool> flags;
  for (const Json& entry : config_[key]) flags.push_back(entry == on);
  return flags;
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number() || config_[key] <= 0) refuse(key, "a number above 0");
  return config_[key];
}

std::int64_t ConfigReader::token(const std::string& key, std::int64_t fallback) const {
  if (!has(key)) return is_null(key) ? -1 : fallback;
  return config_[key].is_number_unsigned() ? config_[key].get<std::int64_t>() : -1;
}

bool ConfigReader::flag(const std::string& key, bool fallback) const {
  if (has(key) && !config_[key].is_boolean()) refuse(key, "true or false");
  return has(key) ? config_[key].get<bool>() : fallback;
}

std::string ConfigReader::text(const std::string& key, const std::string& fallback) const {
  if (has(key) && !config_[key].is_string()) refuse(key, "a string");
  return has(key) ? config_[key].get<std::string>() : fallback;
}

ConfigReader ConfigReader::object(const std::string& key) const {
  if (!has(key) || !config_[key].is_object()) refuse(key, "an object");
  return {config_[key], fmt::format("{}, in \"{}\"", source_, key)};
}

ModelSpec read_spec(const Json& config, const std::string& source, std::set<std::string>* asked) {
  const ConfigReader reader(config, source, asked);
  if (reader.has("quantization_config")) reader.refuse("quantization_config", "a model that is not quantized");
  if (!reader.flag("is_causal", true)) reader.refuse("is_causal", "true, since it samples from left to right");
  if (reader.has("transformers_weights")) reader.refuse("transformers_weights", "the weights under their usual names");
  const std::string family = reader.text("model_type", "");
  const std::map<std::string, ModelSpec (*)(const ConfigReader&)> families{
      {"gpt2", read_gpt2},   {"llama", read_llama}, {"mistral", read_mistral},
      {"qwen2", read_qwen2}, {"qwen3", read_qwen3}, {"smollm3", read_smollm3}};
  if (!families.contains(family)) {
    reader.refuse("model_type", fmt::format("\"{}\"", fmt::join(std::views::keys(families), "\" or \"")));
  }
  ModelSpec spec = families.at(family)(reader);
  check_parameter_count(spec, source);
  spec.family = family;
  spec.initial_std = reader.number("initializer_range", 0.02);
  return spec;
}

}  // namespace troupe
