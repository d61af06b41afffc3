#include <troupe/models/families/llama.hpp>

namespace troupe {

ModelSpec read_mistral(const ConfigReader& config) {
  ModelSpec spec = read_llama_variant(config, {.kv_heads = 8, .context = 131072});
  read_windows(spec, config, config.window(4096), [](std::int64_t) { return true; });
  return spec;
}

}  // namespace troupe
