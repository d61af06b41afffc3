#pragma once

#include <troupe/io/text/jinja/value.hpp>

namespace troupe::jinja {

/// Implements Python's `str`. An undefined value gives an empty string.
std::string to_string(const Value& value);

/// Implements Python's `repr`.
std::string to_repr(const Value& value);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};

std::string to_json_text(const Value& value, const JsonStyle& style);

}  // namespace troupe::jinja
