#pragma once

#include <string_view>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// Parses one YAML document, with its anchors and merge keys. Throws InputError, also for a key that is there twice.
Json parse_yaml(std::string_view text, std::string_view source);

/// Returns the null, flag or number that an unquoted value spells for Python's YAML readers, or else the text itself.
Json typed_scalar(std::string_view text);

}  // namespace troupe
