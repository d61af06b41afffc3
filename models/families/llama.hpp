#pragma once

#include <functional>

#include <troupe/models/families/family.hpp>
#include <troupe/models/families/rope_config.hpp>

namespace troupe {

/// Where a family differs from Llama.
struct LlamaVariant {
  bool qkv_bias = false, out_bias = false, mlp_bias = false, head_norms = false, gated_attention = false;
  /// Its norms multiply by their weight plus this.
  double norm_offset = 0;
  /// This is the key of its activation, which is "gelu_pytorch_tanh" if `uses_gelu` and else "silu".
  const char* activation_key = "hidden_act";
  bool uses_gelu = false;
  std::vector<std::string> prefixes{"model."};

  // transformers takes these values where config.json has none. Llama's head_dim and kv_heads follow from its width and
  // heads.
  std::optional<std::int64_t> vocabulary, heads, head_dim, kv_heads;
  std::int64_t context = 2048, pad_token = -1;
  double norm_epsilon = 1e-6;
  RopeDefaults rope;
  bool tied = false;
  /// Whether the model around this one ties the embeddings, whatever this one's settings say.
  bool is_tied_outside = false;
};

/// Builds a model from Llama's blocks, under Llama's names. Each method adds the parameters of what it returns.
class LlamaBuilder {
 public:
  /// Reads the sizes, and adds the vocabulary.
  LlamaBuilder(const ConfigReader& config, LlamaVariant variant);

  std::int64_t layers() const { return layers_; }
  const HeadShape& heads() const { return heads_; }
  std::string name(std::int64_t layer, std::string_view module) const;

  /// Returns the norm of that module, over the model's width unless `size` is given.
  Norm norm(const std::string& module, std::optional<std::int64_t> size = {});
  /// It uses the model's first RoPE.
  Block attention(std::int64_t layer);
  Block mlp(std::int64_t layer, std::string_view norm_name = "post_attention_layernorm");
  /// Returns the MLP of that module, and its last projection.
  std::pair<Mlp, Linear> mlp_of(const std::string& module, std::int64_t units);
  /// Adds the final norm. Unless `spec` has RoPEs by now, it reads the one that all layers have.
  ModelSpec finish();

  ModelSpec spec;

 private:
  ConfigReader config_;
  LlamaVariant variant_;
  HeadShape heads_;
  std::int64_t layers_;
};

/// Reads a model whose layers all have attention and an MLP.
ModelSpec read_llama_variant(const ConfigReader& config, const LlamaVariant& variant);

/// Returns the first module of a layer of a model from read_llama_variant().
inline Attention& attention_of(ModelSpec& spec, std::int64_t layer) {
  return std::get<Attention>(spec.layers[layer].blocks.front().module);
}

/// Gives `window` to the layers that "layer_types" calls sliding or, without that list, to those that `slides` picks.
void read_windows(ModelSpec& spec, const ConfigReader& config, std::int64_t window,
                  const std::function<bool(std::int64_t layer)>& slides);

}  // namespace troupe
