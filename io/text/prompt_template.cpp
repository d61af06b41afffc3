#include <algorithm>
#include <cctype>

#include <troupe/io/error.hpp>
#include <troupe/io/text/prompt_template.hpp>

namespace troupe {
namespace {

bool is_letter(unsigned char c) { return std::isalpha(c) != 0 || c == '_' || c >= 0x80; }

/// Returns the name in the braces that `text` starts with, or nothing.
std::string_view field_at(std::string_view text) {
  if (text.size() < 3 || text[0] != '{' || !is_letter(text[1])) return {};
  const auto end = std::find_if_not(text.begin() + 1, text.end(), [](unsigned char c) {
    return is_letter(c) || std::isdigit(c) != 0 || c == '.' || c == '-' || c == ' ';
  });
  return end != text.end() && *end == '}' ? std::string_view(text.begin() + 1, end) : std::string_view();
}

bool ends_in_latex_command(std::string_view text) {
  const auto before = std::ranges::find_if_not(text.rbegin(), text.rend(), is_letter);
  return before != text.rbegin() && before != text.rend() && *before == '\\';
}

}  // namespace

PromptTemplate::PromptTemplate(std::string_view text) {
  for (int open_pairs = 0; !text.empty();) {
    if (const std::string_view field = field_at(text); !field.empty()) {
      // Filling in \boxed{answer} would give the answer away.
      if (ends_in_latex_command(texts_.back())) {
        throw InputError(
            "{{{0}}} follows a LaTeX command. Write {{{{{0}}}}} for that text, or {{{{{{{0}}}}}}} for the "
            "field in braces",
            field);
      }
      fields_.emplace_back(field);
      texts_.emplace_back();
      text.remove_prefix(field.size() + 2);
      continue;
    }
    const bool opens = text.starts_with("{{"), closes = text.starts_with("}}") && open_pairs > 0;
    open_pairs += static_cast<int>(opens) - static_cast<int>(closes);
    texts_.back() += text.front();
    text.remove_prefix(opens || closes ? 2 : 1);
  }
  if (fields_.empty()) throw InputError("it names no field. Put one in single braces, as in {{question}}");
}

std::string PromptTemplate::fill(const std::function<std::string(const std::string&)>& value_of) const {
  std::string text = texts_.front();
  for (std::size_t i = 0; i < fields_.size(); ++i) text.append(value_of(fields_[i])).append(texts_[i + 1]);
  return text;
}

}  // namespace troupe
