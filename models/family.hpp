#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// Reads `config` as the family that it names. Throws InputError, naming `source`, for all that is not supported.
/// `asked` gets the keys that the family looks for.
ModelSpec read_spec(const Json& config, const std::string& source, std::set<std::string>* asked = nullptr);

/// Of each size of a model: far above any, and small enough that the product of two cannot overflow.
inline constexpr std::int64_t max_model_size = 1 << 24;

/// Typed access to config.json, or to an object in it. Null counts as absent, unless a member says otherwise.
class ConfigReader {
 public:
  ConfigReader(const Json& config, std::string source, std::set<std::string>* asked = nullptr)
      : config_(config), source_(std::move(source)), asked_(asked) {}

  bool empty() const { return config_.empty(); }
  bool has(const std::string& key) const;
  /// For the keys where transformers takes null to mean something else than its default.
  bool is_null(const std::string& key) const { return !has(key) && config_.contains(key); }
  /// A positive whole number. Without a fallback the key is required.
  std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  /// A size that counts layers.
  std::int64_t layers(const std::string& key) const;
  /// A whole number that may be 0.
  std::int64_t count(const std::string& key, std::int64_t fallback) const;
  /// "sliding_window", where null is no window.
  std::int64_t window(std::int64_t fallback) const;
  /// A list that has `on` or `off` for each layer.
  std::vector<bool> per_layer(const std::string& key, std::size_t layers, const Json& on, const Json& off) const;
  /// A positive number.
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  /// A token id, or -1 for null.
  std::int64_t token(const std::string& key, std::int64_t fallback) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  ConfigReader object(const std::string& key) const;

  [[noreturn]] void refuse(const std::string& key, std::string_view supported) const;

 private:
  const Json& config_;
  std::string source_;
  std::set<std::string>* asked_;
};

/// A module of the model's files, and the outputs that it adds to a parameter.
struct Part {
  std::string module;
  std::int64_t outputs = 0;
  /// Its outputs are this many equal runs, each of which is split by itself.
  std::int64_t sections = 1;
};

/// Which side of a parameter tensor parallelism divides.
enum class Split : std::uint8_t { none, outputs, inputs };

/// Each adds parameters to `spec`, with their names in the model's files.
Affine add_projection(ModelSpec& spec, const std::vector<Part>& parts, std::int64_t inputs, Split split, bool bias,
                      bool input_major = false);
Affine add_norm(ModelSpec& spec, const std::string& module, std::int64_t width);
int add_table(ModelSpec& spec, const std::string& module, std::int64_t rows, Split split);
/// The embedding, and the output layer that may be the same parameter.
void add_vocabulary(ModelSpec& spec, const std::string& embedding_module, bool tied);

/// `theta` is for a config.json that has none.
RopeSpec read_rope(const ConfigReader& config, std::int64_t context, double theta);

/// Gives `window` to the layers that "layer_types" calls sliding or, without that list, to those that `slides` picks.
void read_windows(ModelSpec& spec, const ConfigReader& config, std::int64_t window,
                  const std::function<bool(std::int64_t layer)>& slides);

/// Where a family differs from Llama.
struct LlamaVariant {
  bool qkv_bias = false, out_bias = false, mlp_bias = false, head_norms = false;

  // What transformers takes where config.json has none. Llama's first two follow from its width and heads.
  std::optional<std::int64_t> head_dim, kv_heads;
  std::int64_t context = 2048, pad_token = -1;
  double rope_theta = 10000;
  bool tied = false;
};

ModelSpec read_llama_variant(const ConfigReader& config, const LlamaVariant& variant);

ModelSpec read_llama(const ConfigReader& config);
ModelSpec read_mistral(const ConfigReader& config);
ModelSpec read_smollm3(const ConfigReader& config);
ModelSpec read_qwen2(const ConfigReader& config);
ModelSpec read_qwen3(const ConfigReader& config);
ModelSpec read_gpt2(const ConfigReader& config);

}  // namespace troupe
