#include <algorithm>
#include <array>

#include <troupe/io/text/reasoning.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
constexpr auto openings = std::to_array<std::string_view>({"<think>", "<thinking>", "<reasoning>", "[THINK]"});
constexpr auto closings = std::to_array<std::string_view>({"</think>", "</thinking>", "</reasoning>", "[/THINK]"});

/// 0 if there is none.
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
  return first_opening(text.substr(after_last_closing(text))) != nowhere;
}

std::string_view outside_reasoning(std::string_view text, bool starts_inside) {
  const std::size_t start = after_last_closing(text);
  if (starts_inside && start == 0) return "";
  text.remove_prefix(start);
  return text.substr(0, first_opening(text));
}

}  // namespace troupe
