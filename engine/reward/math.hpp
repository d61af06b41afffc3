#pragma once

#include <optional>
#include <string>
#include <string_view>

/// The maths checker does no algebra: numbers are compared by their exact values, and all else by its spelling.
namespace troupe {

/// Returns what the last \boxed{} holds, or else the line after the last `####`, `Answer:` or `answer is`. Where the
/// text has <answer> tags, only the last pair counts, and needs no other mark. Reasoning never counts.
std::optional<std::string_view> marked_answer(std::string_view text);

/// Returns the answer in a row's field: what that marks, the one entry of a JSON list, or else all of it.
std::string wanted_answer(std::string_view field);

bool same_answer(std::string_view given, std::string_view wanted);

}  // namespace troupe
