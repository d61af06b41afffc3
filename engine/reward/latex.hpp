#pragma once

#include <cctype>
#include <string>
#include <string_view>

/// These helpers serve both to find and to compare mathematical answers.
namespace troupe::latex {

inline constexpr std::size_t npos = std::string_view::npos;

inline bool is_letter(unsigned char c) { return std::isalpha(c) != 0; }
inline bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

/// Returns where the brace at `open` is closed.
inline std::size_t closing_brace(std::string_view text, std::size_t open) {
  for (std::size_t at = open, depth = 0; at < text.size(); ++at) {
    if (text[at] == '\\') {
      ++at;
    } else if (text[at] == '{') {
      ++depth;
    } else if (text[at] == '}' && --depth == 0) {
      return at;
    }
  }
  return npos;
}

}  // namespace troupe::latex
