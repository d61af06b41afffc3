#include <cmath>

#include <troupe/models/families/mixture.hpp>

namespace troupe {

ModelSpec read_granitemoe(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  LlamaBuilder model(config, {.qkv_bias = bias, .out_bias = bias});
  const Mixture mixture{.router = read_router(config, "num_local_experts", 8, 2),
                        .units = config.size("intermediate_size"),
                        .module = "block_sparse_moe",
                        .router_name = "router"};
  ModelSpec& spec = model.spec;
  spec.embedding.scale = config.number("embedding_multiplier", 1);
  for (std::int64_t i = 0; i < model.layers(); ++i) {
    spec.layers.push_back({{model.attention(i), add_experts(model, i, mixture)}});
    attention_of(spec, i).scale = config.number("attention_multiplier", 1) * std::sqrt(model.heads().head_dim);
    for (Block& block : spec.layers.back().blocks) block.scale = config.number("residual_multiplier", 1);
    // The published files have these names for the layer's last three tensors.
    auto weight = spec.weights.end() - 3;
    for (const char* name : {"router.layer", "input_linear", "output_linear"})
      (weight++)->old_name = model.name(i, fmt::format("block_sparse_moe.{}.weight", name));
  }
  ModelSpec whole = model.finish();
  whole.final_norm.scale = 1 / config.number("logits_scaling", 1);
  return whole;
}

}  // namespace troupe
