#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include <fmt/format.h>

/// These helpers deal with how rows and their field names are spelled.
namespace troupe {

/// Appends `text`, which is valid UTF-8, as a JSON string: what to_text gives, in a fraction of its time.
inline void append_quoted(std::string& out, std::string_view text) {
  constexpr std::string_view special = "\"\\\b\f\n\r\t", letters = R"("\bfnrt)";
  out += '"';
  while (true) {
    const auto plain = std::ranges::find_if(text, [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; });
    out.append(text.begin(), plain);
    if (plain == text.end()) break;
    const std::size_t known = special.find(*plain);
    out += known != std::string_view::npos ? std::string{'\\', letters[known]} : fmt::format("\\u{:04x}", int{*plain});
    text = {plain + 1, text.end()};
  }
  out += '"';
}

/// Whether two names are the same to a person, as "Data Source" and "data_source" are.
inline bool same_name(std::string_view a, std::string_view b) {
  const auto plain = [](char c) { return c == ' ' || c == '-' ? '_' : c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; };
  return std::ranges::equal(a, b, {}, plain, plain);
}

}  // namespace troupe
