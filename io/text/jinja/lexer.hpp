#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::jinja {

struct Token {
  /// Symbols are the operators, the brackets, and `{{`, `}}`, `{%` and `%}`.
  enum class Kind : std::uint8_t { text, symbol, name, string, integer, floating, end };

  Kind kind;
  std::string text;  ///< A string's text has no quotes or escapes.
  int line;
};

/// Splits a template into tokens, with white space control as with `trim_blocks` and `lstrip_blocks`. The last token is
/// an `end`.
std::vector<Token> tokenize(std::string_view text, std::string_view source);

/// Throws the InputError for a template that cannot be read.
[[noreturn]] void fail_syntax(std::string_view source, int line, std::string_view problem);

}  // namespace troupe::jinja
