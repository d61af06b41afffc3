#include <algorithm>
#include <array>

#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
constexpr auto openings = std::to_array<std::string_view>(
    {"<think>", "<thinking>", "<reasoning>", "<thought>", "[THINK]", "<seed:think>", "<|begin_of_thought|>"});
constexpr auto closings = std::to_array<std::string_view>(
    {"</think>", "</thinking>", "</reasoning>", "</thought>", "[/THINK]", "</seed:think>", "<|end_of_thought|>"});

/// Returns the offset after the last closing tag, or 0 if there is none.
std::size_t after_last_closing(std::string_view text) {
  std::size_t end = 0;
  for (const std::string_view tag : closings) {
    if (const std::size_t at = text.rfind(tag); at != nowhere) end = std::max(end, at + tag.size());
  }
  return end;
}

std::size_t first_opening(std::string_view text) {
  std::size_t first = nowhere;
  for (const std::string_view tag : openings) first = std::min(first, text.find(tag));
  return first;
}

}  // namespace

bool is_reasoning_tag(std::string_view text) {
  return std::ranges::count(openings, text) + std::ranges::count(closings, text) > 0;
}

bool ends_in_reasoning(std::string_view text) {
  text = trim_end(text.substr(after_last_closing(text)));
  return std::ranges::any_of(openings, [&](std::string_view tag) {
    const std::size_t at = text.rfind(tag);
    if (at == nowhere) return false;
    const std::size_t before = text.substr(0, at).find_last_not_of(' ');
    const bool starts_turn =
        before == nowhere || text[before] == '\n' || text.substr(0, before + 1).ends_with("ssistant:");
    return starts_turn || text.substr(at + tag.size(), 1).find_first_of(" \n.,;:`'\")") == nowhere;
  });
}

Reasoned split_reasoning(std::string_view text, bool starts_inside) {
  const std::string_view start = trim_start(text);
  const auto opening = std::ranges::find_if(openings, [&](std::string_view tag) { return start.starts_with(tag); });
  if (opening == openings.end() && !starts_inside) return {.rest = text};
  const std::string_view tag = opening == openings.end() ? "" : *opening, inside = start.substr(tag.size());
  const std::string_view closing =
      std::ranges::min(closings, {}, [&](std::string_view one) { return inside.find(one); });
  const std::size_t end = inside.find(closing);
  return {tag, trim(inside.substr(0, end)), end == nowhere ? "" : trim_start(inside.substr(end + closing.size()))};
}

std::string_view outside_reasoning(std::string_view text, bool starts_inside) {
  const std::size_t start = after_last_closing(text), opened = first_opening(text);
  if (starts_inside && start == 0) return "";
  const std::string_view after = text.substr(start, first_opening(text.substr(start)));
  // Some models answer first, and give their reasons afterwards.
  const bool answers_first =
      !starts_inside && trim(after).empty() && opened < start && after_last_closing(text.substr(0, opened)) == 0;
  return answers_first ? text.substr(0, opened) : after;
}

}  // namespace troupe
