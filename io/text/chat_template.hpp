#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/jinja/template.hpp>

namespace troupe {

/// Turns a conversation into a prompt, as transformers' `apply_chat_template` does. Threads may share one.
class ChatTemplate {
 public:
  /// `source` names the template in errors, and `special_tokens` maps names such as `bos_token` to strings.
  ChatTemplate(std::string_view text, std::string source, Json special_tokens = Json::object());

  /// Reads `chat_template.jinja`, or else `chat_template` in `tokenizer_config.json`. Nothing if there is neither.
  /// Each rendering gets `arguments`, which are a JSON object as text, or empty.
  static std::optional<ChatTemplate> from_folder(const fs::path& model_folder, std::string_view arguments = {});

  /// The prompt holds its special tokens already, so encode it without adding any.
  /// `tools` is a list of schemas in OpenAI's form, or null. It wins over an argument of that name.
  std::string render(const Json& messages, bool add_generation_prompt, const Json& tools = nullptr) const;

  /// Makes `strftime_now` show the start of this day instead of the local time.
  void fix_date(std::chrono::year_month_day date) { date_ = date; }

 private:
  jinja::Template default_;
  std::optional<jinja::Template> tool_use_;  ///< Some models have a second template for conversations with tools.
  Json constants_;                           ///< The special tokens, and the arguments.
  std::optional<std::chrono::year_month_day> date_;
};

}  // namespace troupe
