#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace troupe {

/// One character, or one byte of a broken one, which reads as U+FFFD.
struct Utf8Char {
  char32_t code;
  std::size_t size;  ///< The size is in bytes, and at least 1.
  bool valid;
};

/// Reads the start of a text that is not empty.
Utf8Char first_char(std::string_view text);

/// Reads the end of a text that is not empty.
Utf8Char last_char(std::string_view text);

void append_utf8(std::string& out, char32_t code);

/// Whether a character has Unicode's White_Space property.
bool is_white_space(char32_t code);

bool is_valid_utf8(std::string_view text);

/// Replaces each broken sequence by U+FFFD, as Rust's `from_utf8_lossy` and Python's `errors="replace"` do.
std::string to_valid_utf8(std::string_view text);

/// Returns the text as one line that is safe on a terminal. Controls, bidi marks and broken bytes become escapes.
std::string printable(std::string_view text);

/// Removes Unicode white space from both ends.
std::string_view trim(std::string_view text);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);

}  // namespace troupe
