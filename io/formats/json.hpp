#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include <troupe/io/files.hpp>

namespace troupe {

/// Objects keep their order, which chat templates and run files show to the user. A lookup is linear, so a huge
/// object such as a vocabulary needs nlohmann::json instead.
using Json = nlohmann::ordered_json;

/// Parses `text`, which starts at line `first_line` of `source`. Throws InputError with the line and column.
Json parse_json(std::string_view text, std::string_view source, std::size_t first_line = 1);

/// Reads a file that must hold one JSON object.
Json read_json_object(const fs::path& path);

/// Valid JSON even where a string holds broken UTF-8. One line unless `indent` is given.
std::string to_text(const Json& value, int indent = -1);

void write_json(const fs::path& path, const Json& value);

}  // namespace troupe
