#include <troupe/models/families/llama.hpp>

namespace troupe {

ModelSpec read_smollm3(const ConfigReader& config) {
  const bool bias = config.flag("attention_bias", false);
  ModelSpec spec = read_llama_variant(config, {.qkv_bias = bias,
                                               .out_bias = bias,
                                               .mlp_bias = config.flag("mlp_bias", false),
                                               .kv_heads = 4,
                                               .context = 32768,
                                               .pad_token = 128004,
                                               .rope = {2e6},
                                               .tied = true});
  const auto interval = config.size("no_rope_layer_interval", 4);
  for (std::int64_t i = 0; i < std::ssize(spec.layers); ++i)
    attention_of(spec, i).rope = (i + 1) % interval != 0 ? 0 : -1;
  if (config.has("no_rope_layers")) {
    // Despite its name, 1 is a layer that has RoPE.
    const std::vector<bool> rotates = config.per_layer("no_rope_layers", spec.layers.size(), 1, 0);
    for (std::int64_t i = 0; i < std::ssize(rotates); ++i) attention_of(spec, i).rope = rotates[i] ? 0 : -1;
  }
  const bool slides = config.flag("use_sliding_window", false);
  read_windows(spec, config, config.window(no_window),
               [&](std::int64_t layer) { return slides && attention_of(spec, layer).rope < 0; });
  return spec;
}

}  // namespace troupe
