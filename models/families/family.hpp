#pragma once

#include <troupe/models/families/config_reader.hpp>
#include <troupe/models/spec.hpp>

/// A family is a function that reads config.json into a ModelSpec.
namespace troupe {

/// Reads `config` as the family that it names. Throws InputError, naming `source`, for all that is not supported.
/// `asked` gets the keys that the family looks for.
ModelSpec read_spec(const Json& config, const std::string& source, std::set<std::string>* asked = nullptr);

ModelSpec read_deepseek_v3(const ConfigReader& config);
ModelSpec read_gemma3(const ConfigReader& config);
ModelSpec read_glm4_moe(const ConfigReader& config);
ModelSpec read_gpt2(const ConfigReader& config);
ModelSpec read_granitemoe(const ConfigReader& config);
ModelSpec read_llama(const ConfigReader& config);
ModelSpec read_mistral(const ConfigReader& config);
ModelSpec read_qwen2(const ConfigReader& config);
ModelSpec read_qwen3(const ConfigReader& config);
ModelSpec read_qwen3_moe(const ConfigReader& config);
ModelSpec read_qwen3_5(const ConfigReader& config);
ModelSpec read_smollm3(const ConfigReader& config);

/// A module of the model's files, and the outputs that it adds to a projection.
struct Outputs {
  std::string module;
  /// Tensor parallelism splits each of these runs of outputs by itself.
  std::vector<std::int64_t> sections;
};

/// Which side of a parameter tensor parallelism divides.
enum class Split : std::uint8_t { none, outputs, inputs };

/// Each of these adds parameters to `spec`, under their names in the model's files.
Linear add_linear(ModelSpec& spec, const std::vector<Outputs>& outputs, std::int64_t inputs, Split split, bool bias,
                  bool input_major = false);
/// Adds a parameter that is no projection. Its rows are these `sections`, and `rest` is the rest of its shape.
int add_tensor(ModelSpec& spec, ParameterSpec::Kind kind, const std::string& name,
               const std::vector<std::int64_t>& sections, Split split, const std::vector<std::int64_t>& rest = {});
/// Replaces the output layer of a model whose embeddings are tied by the head of transformers' sequence classifiers.
void add_value_head(ModelSpec& spec);
/// Adds the embedding, and the output layer that may be the same parameter.
void add_vocabulary(ModelSpec& spec, const std::string& embedding_module, bool tied);

}  // namespace troupe
