#include <troupe/models/family.hpp>

namespace troupe {
namespace {

ModelSpec read_qwen(const ConfigReader& config, const LlamaVariant& variant) {
  if (config.flag("use_sliding_window", false)) config.refuse("use_sliding_window", "false");
  // Where they are missing, transformers gives these other values than Llama's.
  config.size("num_key_value_heads");
  config.size("max_position_embeddings");
  return read_llama_variant(config, variant);
}

}  // namespace

ModelSpec read_qwen2(const ConfigReader& config) { return read_qwen(config, {.qkv_bias = true}); }

ModelSpec read_qwen3(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  return read_qwen(config, {.qkv_bias = bias, .out_bias = bias, .head_norms = true, .head_dim = 128});
}

}  // namespace troupe
