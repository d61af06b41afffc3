#pragma once

#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>

/// These functions handle JSON whose numbers keep their spelling. A double would turn 1.50 into 1.5, and round an
/// integer of 20 digits.
namespace troupe {

/// Works as parse_json does, but a number that is no 64-bit integer becomes a binary value that holds its text.
Json parse_as_written(std::string_view text, std::string_view source, std::size_t first_line = 1);

/// Serializes a value from parse_as_written(), on one line and without spaces.
std::string json_as_written(const Json& value);

/// Returns a string's content, and anything else as JSON.
std::string text_as_written(const Json& value);

}  // namespace troupe
