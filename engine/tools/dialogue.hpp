#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include <troupe/engine/tools/tool_calls.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// A conversation, as a chat template takes it.
struct Chat {
  Json messages = Json::array();
  /// These are the schemas of the tools and the template's further variables. Each may be null.
  Json tools, arguments;
  /// The model is to go on with the last message, which is the assistant's.
  bool continues = false;
};

/// How one model's conversations become tokens, and its completions messages. What the model has said is never rendered
/// again, since a template may drop or respell it. Instead, the template shows what follows a made-up reply.
class Dialogue {
 public:
  /// `format` is as tools.format. It takes any model, and its methods throw InputError for what that cannot do.
  Dialogue(const Model& model, std::string_view format, std::chrono::year_month_day date);

  /// Throws unless Troupe can read the model's calls.
  CallFormat format() const;
  /// Throws unless the template can show the model an answer: a tool's, or else the user's.
  void require_answers(bool of_tools) const;
  /// Whether the template tells the model of these tools.
  bool shows(const Json& tools) const;

  /// Text in the chat becomes a special token wherever it spells one, unless it has been through make_plain().
  std::vector<std::int32_t> prompt(const Chat& chat) const;
  /// Returns the tokens from the end of the assistant's message at `reply`, which the model has ended with
  /// `last_token`, up to where it goes on. Their text never becomes a special token. It returns nothing if the template
  /// does not show where that message ends.
  std::optional<std::vector<std::int32_t>> continuation(Chat chat, std::size_t reply, std::int32_t last_token) const;

  /// Returns the assistant's message, with any `reasoning_content` apart. It has `tool_calls` only if `tools` is not
  /// null.
  Json message_of(const Trajectory& completion, const Json& tools) const;
  const Tokenizer& tokenizer() const { return tokenizer_; }

 private:
  const ChatTemplate& chat_template() const;
  std::string render(const Chat& chat) const;
  /// Returns the rendering after the message at `reply`, from any token that ends it.
  std::optional<std::string> text_after(Chat chat, std::size_t reply) const;
  /// Returns where the first end token is spelled, or npos.
  std::size_t find_end(std::string_view text) const;
  void examine_template(std::string_view format);

  Tokenizer tokenizer_;
  std::vector<std::int32_t> end_tokens_;
  std::string folder_;
  std::optional<ChatTemplate> template_;
  /// No client can guess it, so no message holds it.
  std::string mark_;
  std::optional<CallFormat> format_;
  /// These say why there is no template, and why no format.
  std::string template_flaw_, format_flaw_;
  bool ends_calls_ = false, shows_reasoning_ = false;
};

/// Returns a short chat in which the assistant has had a turn, with a call if the `answers` to it begin with a tool's.
Chat made_up_chat(const Json& answers, const Json& tools);

}  // namespace troupe
