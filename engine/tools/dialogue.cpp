#include <algorithm>
#include <random>

#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/text/plain_text.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
constexpr std::string_view output_mark = "TroupeOutputMark", argument_mark = "TroupeArgumentMark";
// Mistral's template wants nine letters or digits.
constexpr std::string_view call_id = "call00000";

Chat chat_with_answer(bool of_tool) {
  const Json function{
      {"name", "f"}, {"description", "?"}, {"parameters", {{"type", "object"}, {"properties", Json::object()}}}};
  Json answer{{"role", of_tool ? "tool" : "user"}, {"content", output_mark}};
  if (of_tool) answer["name"] = "f";
  return made_up_chat(Json::array({answer}),
                      of_tool ? Json::array({{{"type", "function"}, {"function", function}}}) : Json());
}

/// Leaves nothing of what the message says, and ends it with the mark. Some templates show only the content of a
/// message with calls, and some only the calls.
void put_mark(Json& message, const std::string& mark) {
  message["content"] = mark;
  message.erase("reasoning_content");
  if (!message.contains("tool_calls")) return;
  for (Json& call : message["tool_calls"]) call["function"]["arguments"] = {{argument_mark, mark}};
}

std::string without_special_tokens(std::string text, std::span<const std::int32_t> tokens, const Tokenizer& tokenizer) {
  for (const std::int32_t token : tokens) {
    if (!tokenizer.is_special(token)) continue;
    if (const std::size_t at = text.find(tokenizer.token_bytes(token)); at != nowhere)
      text.erase(at, tokenizer.token_bytes(token).size());
  }
  return text;
}

}  // namespace

Chat made_up_chat(const Json& answers, const Json& tools) {
  Chat chat{{{{"role", "user"}, {"content", "?"}}, {{"role", "assistant"}, {"content", "!"}}}, tools};
  for (const Json& answer : answers) {
    Json& added = chat.messages.emplace_back(answer);
    if (added["role"] != "tool") continue;
    added["tool_call_id"] = call_id;
    const Json call{{"name", tools.at(0).at("function").at("name")}, {"arguments", Json::object()}};
    chat.messages[1]["tool_calls"] = Json::array({{{"id", call_id}, {"type", "function"}, {"function", call}}});
  }
  return chat;
}

Dialogue::Dialogue(const Model& model, std::string_view format, std::chrono::year_month_day date)
    : tokenizer_(model.tokenizer), end_tokens_(model.end_tokens), folder_(model.files.folder()) {
  std::random_device random;
  mark_ = fmt::format("TroupeMark{:08x}{:08x}", random(), random());
  template_flaw_ = fmt::format("messages need a chat template, and {} has none. Set model.chat_template", folder_);
  try {
    template_ = ChatTemplate::from_files(model.files, model.template_arguments, model.chat_template);
  } catch (const InputError& error) {
    template_flaw_ = error.what();
  }
  if (template_) template_->fix_date(date);
  for (const CallFormat known : call_formats) {
    if (format == name_of(known)) format_ = known;
  }
  try {
    examine_template(format);
  } catch (const InputError& error) {
    format_flaw_ = error.what();
  }
}

void Dialogue::examine_template(std::string_view format) {
  Chat chat = chat_with_answer(/*of_tool=*/false);
  chat.messages[1]["reasoning_content"] = mark_;
  chat.messages.erase(2);
  shows_reasoning_ = chat_template().render(chat.messages, false).find(mark_) != nowhere;

  chat = chat_with_answer(/*of_tool=*/true);
  put_mark(chat.messages[1], mark_);
  const std::string whole = render(chat), before = render({Json::array({chat.messages[0]}), chat.tools});
  const std::size_t mark = std::min(whole.size(), whole.rfind(mark_));
  const std::string_view rest = std::string_view(whole).substr(mark);
  const std::size_t end = std::min(find_end(rest), rest.find(output_mark));
  ends_calls_ = find_end(rest) < rest.find(output_mark);
  if (format != "auto") return;
  const std::string_view said = std::string_view(whole).substr(0, end == nowhere ? end : mark + end);
  const std::string_view turn(std::ranges::mismatch(said, before).in1, said.end());
  if (turn.find(argument_mark) == nowhere) format_ = CallFormat::hermes;
  for (const CallFormat known : call_formats) {
    if (!format_ && !parse_turn(turn, known).calls.empty()) format_ = known;
  }
  format_flaw_ = fmt::format(
      "the chat template of {} writes a call in a form that Troupe cannot read: {}. If the model knows another, set "
      "tools.format",
      folder_, excerpt(turn));
}

const ChatTemplate& Dialogue::chat_template() const {
  if (!template_) throw InputError("{}", template_flaw_);
  return *template_;
}

CallFormat Dialogue::format() const {
  if (!format_) throw InputError("{}", format_flaw_);
  return *format_;
}

void Dialogue::require_answers(bool of_tools) const {
  if (text_after(chat_with_answer(of_tools), 1).value_or("").find(output_mark) != nowhere) return;
  throw InputError(
      "the chat template of {} does not show {}, an end token and then a message of the role \"{}\". Give the model a "
      "chat_template.jinja that does",
      folder_, of_tools ? "a call" : "a reply", of_tools ? "tool" : "user");
}

bool Dialogue::shows(const Json& tools) const {
  const Json messages = Json::array({{{"role", "user"}, {"content", "?"}}});
  return render({messages, tools}) != render({messages});
}

std::string Dialogue::render(const Chat& chat) const {
  if (!chat.continues) return chat_template().render(chat.messages, true, chat.tools, chat.arguments);
  Json arguments = chat.arguments;
  arguments["continue_final_message"] = true;
  return chat_template().prompt(chat.messages, chat.tools, arguments);
}

std::vector<std::int32_t> Dialogue::prompt(const Chat& chat) const { return encode_marked(tokenizer_, render(chat)); }

std::size_t Dialogue::find_end(std::string_view text) const {
  std::size_t end = nowhere;
  for (const std::int32_t token : end_tokens_) {
    if (const auto spelled = tokenizer_.token_bytes(token); !spelled.empty()) end = std::min(end, text.find(spelled));
  }
  return end;
}

std::optional<std::string> Dialogue::text_after(Chat chat, std::size_t reply) const {
  const bool has_calls = chat.messages[reply].contains("tool_calls");
  put_mark(chat.messages[reply], mark_);
  const std::string whole = render(chat);
  const std::size_t mark = whole.rfind(mark_);
  if (mark == nowhere) return std::nullopt;
  const std::string_view rest = std::string_view(whole).substr(mark + mark_.size());
  const std::size_t end = find_end(rest);
  if (end != nowhere && (has_calls ? ends_calls_ : trim(rest.substr(0, end)).empty()))
    return std::string(rest.substr(end));
  // This template ends a message with no token, which will do unless it goes on with the rest of a call.
  if (has_calls && whole.find(argument_mark) != nowhere) return std::nullopt;
  return std::string(rest);
}

std::optional<std::vector<std::int32_t>> Dialogue::continuation(Chat chat, std::size_t reply,
                                                                std::int32_t last_token) const {
  for (std::size_t i = reply; i < chat.messages.size(); ++i) make_plain(tokenizer_, chat.messages[i]);
  // Some templates show the tools or the system message again before the user's last message.
  for (Json* part : {&chat.tools, &chat.arguments}) make_plain(tokenizer_, *part);
  if (chat.messages[0]["role"] == "system") make_plain(tokenizer_, chat.messages[0]);
  const std::optional<std::string> text = text_after(std::move(chat), reply);
  if (!text) return std::nullopt;
  std::vector<std::int32_t> tokens = encode_marked(tokenizer_, *text);
  const auto is_end = [&](std::int32_t token) { return std::ranges::count(end_tokens_, token) > 0; };
  // The model has said that one itself, unless a stop string or a limit ended its turn.
  if (!tokens.empty() && is_end(tokens.front()) && is_end(last_token)) tokens.erase(tokens.begin());
  return tokens;
}

Json Dialogue::message_of(const Trajectory& completion, const Json& tools) const {
  const std::string written = completion.as_written();
  Reasoned parts = split_reasoning(written, completion.starts_in_reasoning);
  // Tags that are not the model's own were asked for by the prompt, so its client looks for them in the content.
  const bool is_own =
      completion.starts_in_reasoning || tokenizer_.find(parts.tag) || (shows_reasoning_ && parts.tag == "<think>");
  if (!is_own) parts = {.rest = written};
  ParsedTurn turn = tools.is_null() ? ParsedTurn{std::string(parts.rest)} : parse_turn(parts.rest, format(), tools);
  std::string reasoning(parts.reasoning);
  std::string& last = parts.rest.empty() ? reasoning : turn.content;
  // Either part may have been trimmed, and the stop string with it.
  const std::string_view stop = completion.stop_text;
  for (const std::string_view end : {stop, trim_end(stop), trim_start(stop), trim(stop)}) {
    if (!last.ends_with(end)) continue;
    last.resize(last.size() - end.size());
    break;
  }

  Json message{{"role", "assistant"}, {"content", without_special_tokens(turn.content, completion.tokens, tokenizer_)}};
  if (!reasoning.empty())
    message["reasoning_content"] = without_special_tokens(reasoning, completion.tokens, tokenizer_);
  for (auto& [name, arguments] : turn.calls)
    message["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
  return message;
}

}  // namespace troupe
