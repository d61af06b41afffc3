#include <troupe/models/families/llama.hpp>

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

}  // namespace troupe
