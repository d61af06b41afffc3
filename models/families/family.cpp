#include <map>
#include <numeric>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/models/families/family.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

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

/// The parameter has a tensor of the files for each of `all`, whose name ends in `suffix`.
int add_parameter(ModelSpec& spec, Kind kind, const std::vector<Outputs>& all, const std::string& suffix,
                  const std::vector<std::int64_t>& rest, Split split, bool input_major = false) {
  ensure(!input_major || all.size() == 1, "each tensor of a parameter is one run of its elements");
  const auto shape = [&](std::int64_t outputs, std::vector<std::int64_t> others) {
    others.insert(input_major ? others.end() : others.begin(), outputs);
    return others;
  };
  const auto index = static_cast<int>(spec.parameters.size());
  ParameterSpec parameter{.kind = kind, .input_major = input_major, .stays_float32 = stays_float32(all[0].module)};
  std::int64_t first = 0;
  for (const auto& [module, sections] : all) {
    spec.weights.push_back(
        {module + suffix, shape(std::reduce(sections.begin(), sections.end()), rest), index, first, module});
    first += spec.weights.back().elements();
    parameter.sections.insert(parameter.sections.end(), sections.begin(), sections.end());
  }
  // A parameter is a vector or a matrix, whatever the rank of its tensors.
  const std::int64_t outputs = std::reduce(parameter.sections.begin(), parameter.sections.end());
  parameter.shape = shape(outputs, rest.empty() ? rest : std::vector{first / outputs});
  if (split != Split::outputs) parameter.sections = split == Split::inputs ? rest : std::vector<std::int64_t>();
  if (split != Split::none) parameter.split_axis = (split == Split::outputs) == input_major ? 1 : 0;
  spec.parameters.push_back(std::move(parameter));
  return index;
}

}  // namespace

Linear add_linear(ModelSpec& spec, const std::vector<Outputs>& outputs, std::int64_t inputs, Split split, bool bias,
                  bool input_major) {
  const Split bias_split = split == Split::outputs ? split : Split::none;
  return {add_parameter(spec, Kind::projection, outputs, ".weight", {inputs}, split, input_major),
          bias ? add_parameter(spec, Kind::bias, outputs, ".bias", {}, bias_split) : no_parameter};
}

int add_tensor(ModelSpec& spec, Kind kind, const std::string& name, const std::vector<std::int64_t>& sections,
               Split split, const std::vector<std::int64_t>& rest) {
  return add_parameter(spec, kind, {{name, sections}}, "", rest, split);
}

void add_vocabulary(ModelSpec& spec, const std::string& embedding_module, bool tied) {
  const Outputs outputs{tied ? embedding_module : "lm_head", {spec.vocabulary}};
  spec.output = add_linear(spec, {outputs}, spec.width, Split::outputs, /*bias=*/false).weight;
  spec.embedding.tokens = tied ? spec.output
                               : add_tensor(spec, Kind::table, embedding_module + ".weight", {spec.vocabulary},
                                            Split::outputs, {spec.width});
}

void add_value_head(ModelSpec& spec) {
  ensure(spec.output == spec.embedding.tokens, "a model with a value head has no output layer of its own");
  spec.output = add_linear(spec, {{"score", {1}}}, spec.width, Split::none, /*bias=*/false).weight;
  spec.has_value_head = true;
}

ModelSpec read_spec(const Json& config, const std::string& source, std::set<std::string>* asked) {
  const ConfigReader reader(config, source, asked);
  if (reader.has("quantization_config")) reader.refuse("quantization_config", "a model that is not quantized");
  if (!reader.flag("is_causal", true)) reader.refuse("is_causal", "true, since it samples from left to right");
  if (reader.has("transformers_weights")) reader.refuse("transformers_weights", "the weights under their usual names");
  const std::string family = reader.text("model_type", "");
  const std::map<std::string, ModelSpec (*)(const ConfigReader&)> families{{"deepseek_v3", read_deepseek_v3},
                                                                           {"gemma3", read_gemma3},
                                                                           {"gemma3_text", read_gemma3},
                                                                           {"glm4_moe", read_glm4_moe},
                                                                           {"gpt2", read_gpt2},
                                                                           {"granitemoe", read_granitemoe},
                                                                           {"llama", read_llama},
                                                                           {"mistral", read_mistral},
                                                                           {"qwen2", read_qwen2},
                                                                           {"qwen3", read_qwen3},
                                                                           {"qwen3_5", read_qwen3_5},
                                                                           {"qwen3_5_moe", read_qwen3_5},
                                                                           {"qwen3_5_moe_text", read_qwen3_5},
                                                                           {"qwen3_5_text", read_qwen3_5},
                                                                           {"qwen3_moe", read_qwen3_moe},
                                                                           {"smollm3", read_smollm3}};
  if (!families.contains(family)) {
    reader.refuse("model_type", fmt::format("\"{}\"", fmt::join(std::views::keys(families), "\" or \"")));
  }
  ModelSpec spec = families.at(family)(reader);
  check_parameter_count(spec, source);
  spec.family = family;
  spec.lay_out_state();
  return spec;
}

}  // namespace troupe
