#include <functional>
#include <numeric>

#include <troupe/models/family.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

/// `inputs` is 0 for a vector.
int add_parameter(ModelSpec& spec, Kind kind, const std::vector<Part>& parts, std::int64_t inputs,
                  bool input_major = false) {
  ensure(!input_major || parts.size() == 1, "each part of a parameter is one run of its elements");
  const auto shape = [&](std::int64_t outputs) {
    if (inputs == 0) return std::vector{outputs};
    return input_major ? std::vector{inputs, outputs} : std::vector{outputs, inputs};
  };
  const auto index = static_cast<int>(spec.parameters.size());
  std::int64_t outputs = 0, first = 0;
  for (const Part& part : parts) {
    spec.weights.push_back(
        {part.module + (kind == Kind::bias ? ".bias" : ".weight"), shape(part.outputs), index, first});
    first += spec.weights.back().elements();
    outputs += part.outputs;
  }
  spec.parameters.push_back({kind, shape(outputs), input_major});
  return index;
}

}  // namespace

std::int64_t WeightSpec::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::int64_t ModelSpec::parameter_count() const {
  std::int64_t count = 0;
  for (const WeightSpec& weight : weights) count += weight.elements();
  return count;
}

Affine add_projection(ModelSpec& spec, const std::vector<Part>& parts, std::int64_t inputs, bool bias,
                      bool input_major) {
  return {add_parameter(spec, Kind::projection, parts, inputs, input_major),
          bias ? add_parameter(spec, Kind::bias, parts, 0) : no_parameter};
}

Affine add_norm(ModelSpec& spec, const std::string& module) {
  const std::vector<Part> parts{{module, spec.width}};
  return {add_parameter(spec, Kind::scale, parts, 0),
          spec.norm == ModelSpec::Norm::layer ? add_parameter(spec, Kind::bias, parts, 0) : no_parameter};
}

int add_table(ModelSpec& spec, const std::string& module, std::int64_t rows) {
  return add_parameter(spec, Kind::table, {{module, rows}}, spec.width);
}

void add_vocabulary(ModelSpec& spec, const std::string& embedding_module, bool tied) {
  spec.output =
      add_projection(spec, {{tied ? embedding_module : "lm_head", spec.vocabulary}}, spec.width, false).weight;
  spec.embedding = tied ? spec.output : add_table(spec, embedding_module, spec.vocabulary);
}

void ConfigReader::refuse(const std::string& key, std::string_view supported) const {
  throw InputError("{}: \"{}\" is {}; Troupe needs {}", source_, key,
                   has(key) ? to_text(config_[key]).substr(0, 200) : "missing", supported);
}

std::int64_t ConfigReader::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  // Far above any model, and small enough that the product of two sizes cannot overflow.
  constexpr std::int64_t limit = 1 << 24;
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number_integer() || config_[key] < 1 || config_[key] > limit) {
    refuse(key, fmt::format("a whole number from 1 to {}", limit));
  }
  return config_[key];
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number() || config_[key] <= 0) refuse(key, "a number above 0");
  return config_[key];
}

std::int64_t ConfigReader::token(const std::string& key) const {
  return has(key) && config_[key].is_number_unsigned() ? config_[key].get<std::int64_t>() : -1;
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

ModelSpec read_spec(const Json& config, const std::string& source) {
  const ConfigReader reader(config, source);
  if (reader.has("quantization_config")) reader.refuse("quantization_config", "a model that is not quantized");
  const std::string family = reader.text("model_type", "");
  if (family != "llama" && family != "gpt2") reader.refuse("model_type", R"("llama" or "gpt2")");
  ModelSpec spec = family == "llama" ? read_llama(reader) : read_gpt2(reader);
  spec.family = family;
  spec.initial_std = reader.number("initializer_range", 0.02);
  return spec;
}

}  // namespace troupe
