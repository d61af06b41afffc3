#include <troupe/models/families/config_overrides.hpp>
#include <troupe/models/families/family.hpp>

namespace troupe {
namespace {

Json parse_overrides(std::string_view text) { return parse_json_object(text, "model.config_overrides"); }

/// transformers 4 writes "rope_theta" beside "rope_scaling", and 5 writes it inside "rope_parameters". Overrides in
/// either spelling must work on a file in the other, and a new scaling must not take the other settings away.
void make_room_for_rope(Json& config, const Json& changes) {
  const bool scaling = changes.contains("rope_scaling") || changes.contains("rope_parameters");
  const auto lift = [&](Json& from, const char* inner, const char* outer, Json& lifted) {
    if (!from.contains(inner) || !(scaling || changes.contains(outer))) return;
    lifted[outer] = from[inner];
    from.erase(inner);
  };
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!config.contains(key)) continue;
    Json &rope = config[key], lifted = Json::object();
    for (const char* setting : {"rope_theta", "partial_rotary_factor"}) lift(rope, setting, setting, lifted);
    if (rope.contains("full_attention")) lift(rope["full_attention"], "rope_theta", "rope_theta", lifted);
    if (rope.contains("sliding_attention"))
      lift(rope["sliding_attention"], "rope_theta", "rope_local_base_freq", lifted);
    if (scaling) config.erase(key);
    config.update(lifted);
  }
}

/// The "mrope_" keys say how RoPE treats images. They change nothing for text, but the exports need them.
void keep_image_axes(const Json& before, Json& after) {
  for (const char* old_key : {"rope_parameters", "rope_scaling"}) {
    const Json old = before.value(old_key, Json());
    for (const auto& [setting, value] : old.items()) {
      for (const char* key : {"rope_parameters", "rope_scaling"}) {
        if (setting.starts_with("mrope_") && after.value(key, Json()).is_object())
          after[key].emplace(setting, Json(value));
      }
    }
  }
}

bool is_nested(const Json& config) { return config.contains("text_config") && config["text_config"].is_object(); }

/// Returns the changes to the language model's settings, which may also be given under "text_config".
Json flat_changes(const Json& config, std::string_view overrides) {
  Json changes = parse_overrides(overrides);
  if (!is_nested(config) || !changes.value("text_config", Json()).is_object()) return changes;
  const Json nested = changes["text_config"];
  changes.erase("text_config");
  changes.update(nested);
  return changes;
}

}  // namespace

Json language_settings(const Json& config) { return is_nested(config) ? config["text_config"] : config; }

void set_everywhere(Json& config, const std::string& key, const Json& value) {
  if (is_nested(config)) config["text_config"][key] = value;
  config[key] = value;
}

Json overridden(Json config, std::string_view overrides) {
  if (overrides.empty()) return config;
  const Json changes = flat_changes(config, overrides);
  Json& text = is_nested(config) ? config["text_config"] : config;
  const Json before = text;
  make_room_for_rope(text, changes);
  // transformers works these lists out from such keys and saves them, and from then on they win.
  for (const char* key :
       {"use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval"}) {
    if (changes.contains(key)) text.erase("layer_types");
  }
  if (changes.contains("no_rope_layer_interval")) text.erase("no_rope_layers");
  text.update(changes);
  keep_image_axes(before, text);
  for (const char* key : {"eos_token_id", "tie_word_embeddings"}) {
    if (changes.contains(key)) config[key] = changes[key];
  }
  return config;
}

ModelSpec read_overridden_spec(const Json& config, std::string_view overrides, const std::string& source) {
  if (overrides.empty()) return read_spec(config, source);
  std::set<std::string> asked{"eos_token_id"};
  ModelSpec spec = read_spec(overridden(config, overrides), source + " with model.config_overrides", &asked);
  const Json changes = flat_changes(config, overrides), settings = language_settings(config);
  for (const auto& [key, value] : changes.items()) {
    if (settings.contains(key) || asked.contains(key)) continue;
    throw InputError(
        "model.config_overrides: {} is not in {}, and would have no effect on this {} model. Check its spelling, or "
        "remove it",
        to_text(key).substr(0, 200), source, spec.family);
  }
  return spec;
}

}  // namespace troupe
