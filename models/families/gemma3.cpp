#include <cmath>

#include <troupe/models/families/llama.hpp>

namespace troupe {
namespace {

/// transformers 5 has an object for each type of layer. Older files have a theta for each, and scale only full
/// attention.
std::vector<RopeSpec> read_ropes(const ConfigReader& config, std::int64_t head_dim, std::int64_t context) {
  RopeSpec full{head_dim, config.number("rope_theta", 1e6)},
      sliding{head_dim, config.number("rope_local_base_freq", 1e4)};
  if (config.has("rope_parameters")) {
    const ConfigReader types = config.object("rope_parameters");
    if (types.has("rope_type")) config.refuse("rope_parameters", "an object for each type of layer");
    if (types.has("full_attention")) read_rope_scaling(types.object("full_attention"), context, full);
    if (types.has("sliding_attention")) read_rope_scaling(types.object("sliding_attention"), context, sliding);
  }
  if (config.has("rope_scaling")) read_rope_scaling(config.object("rope_scaling"), context, full);
  return {full, sliding};
}

}  // namespace

ModelSpec read_gemma3(const ConfigReader& whole) {
  const bool has_vision = whole.text("model_type", "") == "gemma3";
  const ConfigReader config = has_vision ? whole.language_model() : whole;
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping", "partial_rotary_factor"}) {
    if (config.has(key)) config.refuse(key, "null");
  }
  if (config.flag("use_bidirectional_attention", false)) config.refuse("use_bidirectional_attention", "false");
  const bool bias = config.flag("attention_bias", false);
  std::vector<std::string> prefixes{"model.", "language_model.model.", "model.language_model."};
  if (has_vision) std::ranges::reverse(prefixes);
  LlamaBuilder model(config, {.qkv_bias = bias,
                              .out_bias = bias,
                              .head_norms = true,
                              .norm_offset = 1,
                              .activation_key = "hidden_activation",
                              .uses_gelu = true,
                              .prefixes = prefixes,
                              .vocabulary = 262208,
                              .heads = 8,
                              .head_dim = 256,
                              .kv_heads = 4,
                              .context = 131072,
                              .pad_token = 0,
                              .is_tied_outside = whole.flag("tie_word_embeddings", true)});
  ModelSpec& spec = model.spec;
  spec.embedding.scale = std::sqrt(spec.width);
  spec.ropes = read_ropes(config, model.heads().head_dim, spec.context);
  for (std::int64_t i = 0; i < model.layers(); ++i) {
    Block attention = model.attention(i), mlp = model.mlp(i, "pre_feedforward_layernorm");
    attention.post_norm = model.norm(model.name(i, "post_attention_layernorm"));
    mlp.post_norm = model.norm(model.name(i, "post_feedforward_layernorm"));
    spec.layers.push_back({{attention, mlp}});
  }
  const auto pattern = config.size("sliding_window_pattern", 6);
  read_windows(spec, config, config.size("sliding_window", 4096),
               [&](std::int64_t layer) { return (layer + 1) % pattern != 0; });
  // Scores are divided by the root of this scalar, and not by that of head_dim.
  const double scale =
      std::sqrt(static_cast<double>(model.heads().head_dim) / config.number("query_pre_attn_scalar", 256));
  for (std::int64_t i = 0; i < model.layers(); ++i) {
    Attention& attention = attention_of(spec, i);
    attention.rope = attention.window == no_window ? 0 : 1;
    attention.query_norm.scale = scale;
  }
  return model.finish();
}

}  // namespace troupe
