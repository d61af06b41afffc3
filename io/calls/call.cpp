#include <algorithm>
#include <cmath>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

std::optional<Json> parse_answer(std::string_view text) {
  try {
    return std::optional<Json>(std::in_place, parse_json(with_plain_nulls(text), "an answer"));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string with_member(const Json& request, std::string_view name, std::string_view json) {
  std::string text = to_text(request);
  text.pop_back();
  return text += fmt::format(R"(,"{}":{}}})", name, json.empty() ? "{}" : json);
}

double pause_before_retry(std::int64_t failures) { return std::min(60.0, 0.5 * std::exp2(failures - 1)); }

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
