#include <ctime>
#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/io/text/special_tokens.hpp>
#include <troupe/io/text/template_arguments.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

// This mark stands where a message is to go on.
constexpr std::string_view open_end = "TroupeContinuesHere ";

struct Source {
  std::string text;
  std::string name;
};

std::optional<Source> from_file(const ModelFiles& files, const std::string& name) {
  const std::string* text = files.find(name);
  return text == nullptr ? std::nullopt : std::optional(Source{*text, files.folder() / name});
}

/// Returns the template of this name in `chat_template`, where a lone string is named "default".
std::optional<Source> from_config(const Json& config, const fs::path& path, const std::string& name) {
  const Json templates = config.value("chat_template", Json());
  if (templates.is_null() || (templates.is_string() && name != "default")) return std::nullopt;
  if (templates.is_string()) return Source{templates.get<std::string>(), path.string() + ": chat_template"};
  for (const Json& entry : templates) {
    if (!entry.contains("name") || !entry.value("template", Json()).is_string()) {
      throw InputError("{}: chat_template must be a string, or a list of objects with a name and a template",
                       path.string());
    }
    if (entry["name"] == name) {
      return Source{entry["template"].get<std::string>(), fmt::format("{}: chat_template '{}'", path.string(), name)};
    }
  }
  if (name != "default") return std::nullopt;
  throw InputError("{}: no chat_template is named 'default'. Save the one to use as chat_template.jinja",
                   path.string());
}

Json as_parts(std::string_view text) { return Json::array({{{"type", "text"}, {"text", text}}}); }

/// Data sets have three names for a message's reasoning, and templates read two. transformers fills those in this way.
void alias_reasoning(Json& message) {
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(key) || message[key].is_null()) continue;
    const Json reasoning = message[key];
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    message["reasoning_content"] = reasoning;
    return;
  }
}

std::tm clock_time(const std::optional<std::chrono::year_month_day>& date) {
  std::tm parts{};
  if (date) {
    const std::time_t start = std::chrono::system_clock::to_time_t(std::chrono::sys_days(*date));
    ::gmtime_r(&start, &parts);
  } else {
    const std::time_t now = std::time(nullptr);
    ::localtime_r(&now, &parts);
  }
  return parts;
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view text, std::string source, Json special_tokens)
    : default_(text, std::move(source)), constants_(std::move(special_tokens)) {}

std::optional<ChatTemplate> ChatTemplate::from_files(const ModelFiles& files, std::string_view arguments,
                                                     std::string_view own_text) {
  const fs::path config_path = files.folder() / "tokenizer_config.json";
  const Json config = files.object("tokenizer_config.json");
  std::optional<Source> main = Source{std::string(own_text), "model.chat_template"}, tool_use;
  if (own_text.empty()) {
    main = from_file(files, "chat_template.jinja");
    tool_use = from_file(files, "additional_chat_templates/tool_use.jinja");
  }
  if (!main) {
    main = from_config(config, config_path, "default");
    tool_use = from_config(config, config_path, "tool_use");
  }
  if (!main) return std::nullopt;

  Json tokens = named_tokens(files);
  if (!arguments.empty()) tokens.update(parse_json_object(arguments, "the template's arguments"));

  ChatTemplate result(main->text, main->name, std::move(tokens));
  if (tool_use) result.tool_use_.emplace(tool_use->text, tool_use->name);
  result.takes_parts_ = !result.shows(Json(open_end)) && result.shows(as_parts(open_end));
  return result;
}

bool ChatTemplate::shows(const Json& content) const try {
  return render(Json::array({{{"role", "user"}, {"content", content}}}), true).find(trim(open_end)) !=
         std::string::npos;
} catch (const InputError&) {
  return false;
}

std::string ChatTemplate::render(const Json& messages, bool add_generation_prompt, const Json& tools,
                                 const Json& arguments) const {
  if (!messages.is_array()) throw InputError("a conversation must be a list of messages, not {}", messages.type_name());
  if (!tools.is_null() && !is_tool_list(tools)) throw InputError("a template's tools must be a list of objects");
  Json context = {{"tools", nullptr}, {"documents", nullptr}};
  context.update(constants_);
  if (!tools.is_null()) context["tools"] = tools;
  if (arguments.is_object()) context.update(arguments);
  context["add_generation_prompt"] = add_generation_prompt;
  context["messages"] = messages;
  for (Json& message : context["messages"]) {
    alias_reasoning(message);
    if (takes_parts_ && message.contains("content") && message["content"].is_string()) {
      message["content"] = as_parts(message["content"].get<std::string>());
    }
  }
  const jinja::Template& chosen = tool_use_ && !context["tools"].is_null() ? *tool_use_ : default_;
  return chosen.render(context, clock_time(date_));
}

std::string ChatTemplate::prompt(const Json& messages, const Json& tools, const Json& arguments) const {
  if (!messages.is_array() || messages.empty() || messages.back().value("role", Json()) != "assistant") {
    return render(messages, true, tools, arguments);
  }
  const char* const key = "continue_final_message";
  if ((arguments.contains(key) ? arguments : constants_).value(key, Json()) != true) {
    throw InputError(
        "the prompt ends with a message of the assistant. If that is the answer, take it out of the prompt. If the "
        "model is to go on with it, set model.template_arguments.continue_final_message to true");
  }
  Json marked = messages;
  Json& content = marked.back()["content"];
  if (!content.is_string()) throw InputError("the last message has no text to go on with");
  content = content.get<std::string>().append(open_end);
  const std::string text = render(marked, false, tools, arguments);
  const std::size_t end = text.rfind(trim(open_end));
  if (end == std::string::npos) throw InputError("the chat template drops the last message, so it cannot be continued");
  // A template that has trimmed the mark's space would have trimmed the message too.
  const std::string_view before = std::string_view(text).substr(0, end);
  return std::string(std::string_view(text).substr(end).starts_with(open_end) ? before : trim_end(before));
}

std::string ChatTemplate::after_answer() const {
  const Json messages{{{"role", "user"}, {"content", "?"}}, {{"role", "assistant"}, {"content", trim(open_end)}}};
  const std::string text = render(messages, false);
  const std::size_t mark = text.rfind(trim(open_end));
  return mark == std::string::npos ? "" : text.substr(mark + trim(open_end).size());
}

}  // namespace troupe
