#include <troupe/models/families/mixture.hpp>

namespace troupe {
namespace {

ModelSpec read_qwen(const ConfigReader& config, LlamaVariant variant) {
  variant.kv_heads = 32;
  variant.context = 32768;
  ModelSpec spec = read_llama_variant(config, variant);
  // Published models give a size, and leave the window off.
  const auto window = config.flag("use_sliding_window", false) ? config.window(4096) : no_window;
  // Despite its name, this counts the first layers, which have no window.
  const auto full_layers = config.count("max_window_layers", 28);
  read_windows(spec, config, window, [&](std::int64_t layer) { return layer >= full_layers; });
  return spec;
}

}  // namespace

ModelSpec read_qwen2(const ConfigReader& config) { return read_qwen(config, {.qkv_bias = true}); }

ModelSpec read_qwen3(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  return read_qwen(config, {.qkv_bias = bias, .out_bias = bias, .head_norms = true, .head_dim = 128});
}

ModelSpec read_qwen3_moe(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  LlamaBuilder model(config, {.qkv_bias = bias, .out_bias = bias, .head_norms = true, .kv_heads = 4, .context = 32768});
  Mixture mixture{read_router(config, "num_experts", 128, 8), config.size("moe_intermediate_size", 768)};
  mixture.router.normalizes = config.flag("norm_topk_prob", false);
  const auto dense = config.indices("mlp_only_layers");
  const auto step = config.size("decoder_sparse_step", 1);
  const auto window = config.flag("use_sliding_window", false) ? config.window(4096) : no_window;
  for (std::int64_t i = 0; i < model.layers(); ++i) {
    const bool is_dense = dense.contains(i) || (i + 1) % step != 0;
    model.spec.layers.push_back({{model.attention(i), is_dense ? model.mlp(i) : add_experts(model, i, mixture)}});
    attention_of(model.spec, i).window = window;
  }
  return model.finish();
}

}  // namespace troupe
