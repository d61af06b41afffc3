#include <algorithm>
#include <array>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

std::string with_nulls(std::string_view text) {
  constexpr std::array<std::string_view, 3> words{"NaN", "Infinity", "-Infinity"};
  std::string json;
  for (bool quoted = false; !text.empty();) {
    const auto word = std::ranges::find_if(words, [&](auto one) { return !quoted && text.starts_with(one); });
    const bool escape = quoted && text.front() == '\\';
    const std::string_view piece = word != words.end() ? *word : text.substr(0, escape ? 2 : 1);
    if (piece == "\"") quoted = !quoted;
    json += word != words.end() ? "null" : piece;
    text.remove_prefix(piece.size());
  }
  return json;
}

}  // namespace

std::optional<Json> parse_answer(std::string_view text) {
  try {
    return std::optional<Json>(std::in_place, parse_json(with_nulls(text), "an answer"));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t bytes = 300;
  text = trim(text);
  return printable(text.substr(0, bytes)) + (text.size() > bytes ? "..." : "");
}

std::string error_in(const Json& answer) {
  const Json error = answer.is_object() ? answer.value("error", Json()) : Json();
  if (error.is_null() || error == false) return "";
  return error.is_string() ? error.get<std::string>() : to_text(error);
}

}  // namespace troupe
