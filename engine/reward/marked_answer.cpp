#include <algorithm>

#include <troupe/engine/reward/latex.hpp>
#include <troupe/engine/reward/math.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using namespace latex;

/// Returns the position after the last of these marks.
template <class... Marks>
std::optional<std::size_t> after_last(std::string_view text, Marks... marks) {
  std::optional<std::size_t> end;
  for (const std::string_view mark : {marks...}) {
    if (const std::size_t at = text.rfind(mark); at != npos) end = std::max(end.value_or(0), at + mark.size());
  }
  return end;
}

std::optional<std::string_view> boxed(std::string_view text) {
  const auto after = after_last(text, "\\boxed", "\\fbox");
  if (!after) return std::nullopt;
  text = trim_start(text.substr(*after));
  if (!text.starts_with('{')) return text.substr(0, text.find_first_of("$\n"));
  const std::size_t close = closing_brace(text, 0);
  return close == npos ? std::nullopt : std::optional(text.substr(1, close - 1));
}

/// Returns what the last <answer> holds, if it is closed.
std::optional<std::string_view> tagged(std::string_view text) {
  const auto after = after_last(text, "<answer>");
  const std::size_t close = after ? text.find("</answer>", *after) : npos;
  return after && close != npos ? std::optional(text.substr(*after, close - *after)) : std::nullopt;
}

/// Returns the position after the last #### that is no heading. A heading starts with a word, and has more text below
/// it.
std::optional<std::size_t> after_hashes(std::string_view text) {
  text = trim_end(text);
  const std::size_t last_line = text.rfind('\n') + 1;
  for (auto after = after_last(text, "####"); after; after = after_last(text.substr(0, *after - 4), "####")) {
    const std::string_view title = text.substr(std::min(text.size(), text.find_first_not_of(" *", *after)));
    if (*after >= last_line || title.size() < 2 || !is_letter(title[0]) || !is_letter(title[1])) return after;
  }
  return std::nullopt;
}

std::optional<std::string_view> announced(std::string_view text) {
  const auto after = std::max(after_last(lower_case(text), "answer:", "answer**:", "answer is"), after_hashes(text));
  if (!after) return std::nullopt;
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(":* \t\r\n", *after)));
  for (const std::string_view maths : {"\\[", "$$"}) {
    if (text.starts_with(maths)) text = trim_start(text.substr(maths.size()));
  }
  text = text.substr(0, text.find('\n'));
  // This finds the end of the sentence, which the dot of a list such as "1. 2" is not.
  for (std::size_t dot = text.find(". "); dot != npos; dot = text.find(". ", dot + 1)) {
    if (dot + 2 < text.size() && is_letter(text[dot + 2])) return text.substr(0, dot);
  }
  return text;
}

}  // namespace

std::optional<std::string_view> marked_answer(std::string_view text) {
  text = outside_reasoning(text);
  const std::optional<std::string_view> in_tags = tagged(text);
  std::optional<std::string_view> answer = boxed(in_tags.value_or(text));
  if (!answer) answer = announced(in_tags.value_or(text));
  if (!answer) answer = in_tags;
  return answer && !trim(*answer).empty() ? std::optional(trim(*answer)) : std::nullopt;
}

std::string wanted_answer(std::string_view field) {
  if (trim(field).starts_with("[\"")) {
    const Json list = Json::parse(field, nullptr, /*allow_exceptions=*/false);
    if (list.is_array() && list.size() == 1 && list[0].is_string()) return list[0];
  }
  return std::string(marked_answer(field).value_or(field));
}

}  // namespace troupe
