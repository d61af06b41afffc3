#pragma once

#include <string_view>

#include <troupe/io/formats/json.hpp>
#include <troupe/models/spec.hpp>

/// `overrides` is a JSON object as text, or empty.
namespace troupe {

/// Returns the part of a config.json that describes the language model: its "text_config", or else all of it.
Json language_settings(const Json& config);
/// Sets a key that transformers reads in two places: at the top of config.json, and in its "text_config".
void set_everywhere(Json& config, const std::string& key, const Json& value);

/// Each key of `overrides` takes the place of that key in the language model's settings, and of what would win over it
/// there. Doing it twice gives the same model.
Json overridden(Json config, std::string_view overrides);

/// Calls read_spec() on the overridden config. It also refuses a key that `config` lacks and the family does not read,
/// which is likely a slip.
ModelSpec read_overridden_spec(const Json& config, std::string_view overrides, const std::string& source);

}  // namespace troupe
