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

/// Parses a whole file that must hold one JSON object.
Json parse_json_object(std::string_view text, std::string_view source);
Json read_json_object(const fs::path& path);

/// Parses an object that a person has typed. It may have comments, and a key that is there twice is refused.
Json parse_typed_object(std::string_view text, std::string_view source);

/// Parses a table with any number of keys, whose order means nothing.
nlohmann::json parse_sorted_json(std::string_view text, std::string_view source);

/// Replaces NaN, Infinity and -Infinity by null. Python writes them, but JSON does not have them.
std::string with_plain_nulls(std::string_view text);

/// Returns valid JSON, even where a string holds broken UTF-8. It is one line unless `indent` is given.
std::string to_text(const Json& value, int indent = -1);

void write_json(const fs::path& path, const Json& value);

/// Returns the error's text for a file whose format_version is `found`.
std::string unknown_version(const fs::path& path, const Json& found, std::int64_t known);

}  // namespace troupe
