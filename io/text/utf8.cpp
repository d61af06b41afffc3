#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <utf8proc.h>

#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr char32_t replacement = 0xFFFD;

/// Bidi controls reorder what a terminal shows, and the two separators break its line.
bool moves_text(char32_t code) {
  return code == 0x061C || code == 0x200E || code == 0x200F || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

Utf8Char first_char(std::string_view text) {
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
  return size > 0 ? Utf8Char{static_cast<char32_t>(code), static_cast<std::size_t>(size), true}
                  : Utf8Char{replacement, 1, false};
}

Utf8Char last_char(std::string_view text) {
  for (std::size_t size = 1; size <= std::min<std::size_t>(4, text.size()); ++size) {
    const Utf8Char last = first_char(text.substr(text.size() - size));
    if (last.valid && last.size == size) return last;
  }
  return {replacement, 1, false};
}

void append_utf8(std::string& out, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data()));
}

bool is_white_space(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) || (code >= '\t' && code <= '\r') ||
         code == 0x85;
}

bool is_valid_utf8(std::string_view text) {
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (!next.valid) return false;
    text.remove_prefix(next.size);
  }
  return true;
}

std::string to_valid_utf8(std::string_view text) {
  if (is_valid_utf8(text)) return std::string(text);
  // utf8proc cannot say where a broken sequence ends, and this library can.
  return nlohmann::json::parse(nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto [code, size, valid] = first_char(text);
    if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (!valid || code < ' ' || code == 0x7F) {
      for (const char byte : text.substr(0, size)) out += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    } else if ((code >= 0x80 && code < 0xA0) || moves_text(code)) {
      out += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
    } else {
      out += text.substr(0, size);
    }
    text.remove_prefix(size);
  }
  return out;
}

std::string_view trim_start(std::string_view text) {
  while (!text.empty() && is_white_space(first_char(text).code)) text.remove_prefix(first_char(text).size);
  return text;
}

std::string_view trim_end(std::string_view text) {
  while (!text.empty() && is_white_space(last_char(text).code)) text.remove_suffix(last_char(text).size);
  return text;
}

std::string_view trim(std::string_view text) { return trim_end(trim_start(text)); }

}  // namespace troupe
