#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/jinja/template.hpp>
#include <troupe/io/text/model_files.hpp>

namespace troupe {

/// Turns a conversation into a prompt, as transformers' `apply_chat_template` does. Threads may share one.
class ChatTemplate {
 public:
  /// `source` names the template in errors, and `special_tokens` maps names such as `bos_token` to strings.
  ChatTemplate(std::string_view text, std::string source, Json special_tokens = Json::object());

  /// Reads `chat_template.jinja`, or else `chat_template` in `tokenizer_config.json`. Returns nothing if there is
  /// neither. Each rendering gets `arguments`, which are a JSON object as text, or empty. `own_text`, unless it is
  /// empty, is used in place of the folder's templates.
  static std::optional<ChatTemplate> from_files(const ModelFiles& files, std::string_view arguments = {},
                                                std::string_view own_text = {});

  /// Renders the messages. The prompt holds its special tokens already, so encode it without adding any. `tools` is a
  /// list of schemas in OpenAI's form, or null. It wins over a fixed argument of that name, and `arguments`, an object
  /// or null, win over both.
  std::string render(const Json& messages, bool add_generation_prompt, const Json& tools = nullptr,
                     const Json& arguments = nullptr) const;

  /// Returns the text from which the model is to go on: a new turn, or with the argument continue_final_message the
  /// assistant's last message. Throws InputError for messages that end with the assistant's and are not to be
  /// continued.
  std::string prompt(const Json& messages, const Json& tools = nullptr, const Json& arguments = nullptr) const;

  /// Returns what the template writes after the text of the assistant's last message.
  std::string after_answer() const;

  /// Makes `strftime_now` show the start of this day instead of the local time.
  void fix_date(std::chrono::year_month_day date) { date_ = date; }

 private:
  /// Whether the text of a user's message with this content is in the rendering.
  bool shows(const Json& content) const;

  /// Whether the template shows a content only if that is a list of parts.
  bool takes_parts_ = false;
  jinja::Template default_;
  std::optional<jinja::Template> tool_use_;  ///< Some models have a second template for conversations with tools.
  Json constants_;                           ///< These are the special tokens and the arguments.
  std::optional<std::chrono::year_month_day> date_;
};

}  // namespace troupe
