#pragma once

#include <string_view>

/// These functions find the reasoning that a model writes between tags such as <think> and </think>.
namespace troupe {

bool is_reasoning_tag(std::string_view text);

/// Whether a prompt opens reasoning and does not close it. A tag that stands as a word within a sentence is only
/// mentioned.
bool ends_in_reasoning(std::string_view text);

struct Reasoned {
  /// The tag that opens the reasoning is empty unless it stands in the text.
  std::string_view tag, reasoning, rest;
};

/// Takes apart a text that begins with reasoning. Any other text is all `rest`. With `starts_inside`, the prompt has
/// opened the reasoning.
Reasoned split_reasoning(std::string_view text, bool starts_inside = false);

/// Returns what follows the last closing tag, up to any further opening one; or if that is blank, what precedes the
/// reasoning. With `starts_inside`, the prompt has opened the reasoning, so a text that never closes it has nothing
/// else.
std::string_view outside_reasoning(std::string_view text, bool starts_inside = false);

}  // namespace troupe
