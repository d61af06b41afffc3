// This file reads deepSeek-V3, and GLM-4.5, which has its experts with ordinary attention.

#include <cmath>

#include <troupe/models/families/mixture.hpp>

namespace troupe {
namespace {

/// These are transformers' defaults, where the two families differ.
struct Defaults {
  std::int64_t experts, units, groups, top_groups, dense_layers;
  double scale;
};

Mixture read_mixture(const ConfigReader& config, const Defaults& defaults) {
  // The publishers' own code reads these keys, and transformers does not.
  if (config.text("scoring_func", "sigmoid") != "sigmoid") config.refuse("scoring_func", R"("sigmoid")");
  if (config.text("topk_method", "noaux_tc") != "noaux_tc") config.refuse("topk_method", R"("noaux_tc")");
  if (config.size("moe_layer_freq", 1) != 1) config.refuse("moe_layer_freq", "1");
  Router router = read_router(config, "n_routed_experts", defaults.experts, 8);
  router.uses_sigmoid = true;
  router.groups = config.size("n_group", defaults.groups);
  router.top_groups = config.size("topk_group", defaults.top_groups);
  router.normalizes = config.flag("norm_topk_prob", !config.is_null("norm_topk_prob"));
  router.scale = config.number("routed_scaling_factor", defaults.scale);
  const std::int64_t in_group = router.experts / router.groups;
  if (router.experts % router.groups != 0 || in_group < 2)
    config.refuse("n_group", "even groups of at least 2 experts");
  if (router.top_groups > router.groups || router.top_groups * in_group < router.top_k)
    config.refuse("topk_group", "at most n_group groups, which hold num_experts_per_tok experts");
  const std::int64_t units = config.size("moe_intermediate_size", defaults.units);
  const std::int64_t shared_units = units * config.size("n_shared_experts", 1);
  if (shared_units > max_model_size) config.refuse("n_shared_experts", "fewer or smaller shared experts");
  return {.router = router,
          .units = units,
          .shared_units = shared_units,
          .has_router_bias = true,
          .shared_name = "shared_experts"};
}

ModelSpec add_layers(LlamaBuilder& model, const ConfigReader& config, const Defaults& defaults,
                     const std::function<Block(std::int64_t)>& attention) {
  const Mixture mixture = read_mixture(config, defaults);
  const std::int64_t dense_layers = config.count("first_k_dense_replace", defaults.dense_layers);
  for (std::int64_t i = 0; i < model.layers(); ++i)
    model.spec.layers.push_back({{attention(i), i < dense_layers ? model.mlp(i) : add_experts(model, i, mixture)}});
  return model.finish();
}

Block latent_attention(LlamaBuilder& model, const ConfigReader& config, std::int64_t layer) {
  ModelSpec& spec = model.spec;
  const auto own = [&](const char* module) { return model.name(layer, std::string("self_attn.") + module); };
  const auto linear = [&](const char* module, std::int64_t outputs, std::int64_t inputs, Split split) {
    return add_linear(spec, {{own(module), {outputs}}}, inputs, split,
                      split != Split::outputs && config.flag("attention_bias", false));
  };
  // These norms do not go by rms_norm_eps.
  const auto norm = [&](const char* module, std::int64_t size) {
    return Norm{.weight = model.norm(own(module), size).weight, .epsilon = 1e-6};
  };
  const Norm before = model.norm(model.name(layer, "input_layernorm"));
  LatentAttention module{.heads = model.heads().heads,
                         .latent_dim = config.size("kv_lora_rank", 512),
                         .rope_dim = spec.ropes.front().dimensions,
                         .key_dim = config.size("qk_nope_head_dim", 128),
                         .value_dim = config.size("v_head_dim", 128),
                         .interleaved = config.flag("rope_interleave", !config.is_null("rope_interleave"))};
  const std::int64_t heads = module.heads, query_dim = module.key_dim + module.rope_dim;
  if (heads * std::max(query_dim + module.value_dim, module.latent_dim) > max_model_size)
    config.refuse("num_attention_heads", "fewer or smaller heads");
  module.scale = spec.ropes.front().score_scale / std::sqrt(query_dim);
  if (config.is_null("q_lora_rank")) {
    module.input = linear("q_proj", heads * query_dim, spec.width, Split::outputs);
  } else {
    const std::int64_t rank = config.size("q_lora_rank", 1536);
    module.query_down = linear("q_a_proj", rank, spec.width, Split::none);
    module.query_norm = norm("q_a_layernorm", rank);
    module.input = linear("q_b_proj", heads * query_dim, rank, Split::outputs);
  }
  module.latent_down = linear("kv_a_proj_with_mqa", module.latent_dim + module.rope_dim, spec.width, Split::none);
  module.latent_norm = norm("kv_a_layernorm", module.latent_dim);
  module.latent_up =
      linear("kv_b_proj", heads * (module.key_dim + module.value_dim), module.latent_dim, Split::outputs);
  spec.parameters.back().is_read_whole = true;
  return {before, module, linear("o_proj", spec.width, heads * module.value_dim, Split::inputs)};
}

}  // namespace

ModelSpec read_deepseek_v3(const ConfigReader& config) {
  const std::int64_t rope_dim = config.size("qk_rope_head_dim", 64);
  if (rope_dim % 2 != 0) config.refuse("qk_rope_head_dim", "an even size");
  LlamaBuilder model(config, {.head_dim = rope_dim, .context = 4096});
  if (model.heads().kv_heads != model.heads().heads)
    config.refuse("num_key_value_heads", "as many as num_attention_heads");
  model.spec.ropes = {read_rope(config, rope_dim, model.spec.context, {})};
  return add_layers(model, config,
                    {.experts = 256, .units = 2048, .groups = 8, .top_groups = 4, .dense_layers = 3, .scale = 2.5},
                    [&](std::int64_t layer) { return latent_attention(model, config, layer); });
}

ModelSpec read_glm4_moe(const ConfigReader& config) {
  LlamaBuilder model(config, {.qkv_bias = config.flag("attention_bias", false),
                              .head_norms = config.flag("use_qk_norm", false),
                              .kv_heads = 8,
                              .context = 131072,
                              .norm_epsilon = 1e-5,
                              .rope = {.share = 0.5}});
  return add_layers(model, config,
                    {.experts = 128, .units = 1408, .groups = 1, .top_groups = 1, .dense_layers = 1, .scale = 1},
                    [&](std::int64_t layer) { return model.attention(layer); });
}

}  // namespace troupe
