#pragma once

#include <string>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// One row of the data, before the tokenizer.
struct Row {
  /// The prompt is text, or a list of messages.
  Json prompt;
  std::string answer;
  /// This names the row, as in "file, line N".
  std::string where;
  /// These have the meanings that they have in a Task.
  std::string source, fields;
  /// These are the row's own variables for the chat template, with its tools among them, as the text of a JSON object.
  /// It may be empty.
  std::string template_arguments;
  /// Under `sft`, this is what follows the prompt, as JSON: text after text, or messages after messages.
  std::string completion;
};

/// Whether a message is one of the assistant's that `sft` may train on.
inline bool is_trained(const Json& message) {
  return message["role"] == "assistant" && message.value("weight", Json(1)) != 0;
}

/// Returns `prompt`, with each content that is a list of text parts joined into one text. Throws InputError unless it
/// is some text or a list of messages. It comes from `field`.
Json checked_prompt(Json prompt, std::string_view field, std::string_view where);

}  // namespace troupe
