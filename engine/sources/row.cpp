#include <algorithm>

#include <troupe/engine/sources/row.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

std::string joined(const Json& parts, std::string_view field, std::string_view where) {
  std::string text;
  for (const Json& part : parts) {
    const Json type = part.is_object() ? part.value("type", Json("text")) : Json();
    if (type == "text" && !part.value("text", Json()).is_string()) {
      throw InputError(R"({}: the field "{}" has a part whose "text" is missing or is no string)", where, field);
    }
    if (type != "text") {
      throw InputError(
          R"({}: the field "{}" has a part of the type {}. Troupe takes only {{"type": "text", "text": ...}})", where,
          field, to_text(type).substr(0, 100));
    }
    text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

}  // namespace

Json checked_prompt(Json prompt, std::string_view field, std::string_view where) {
  for (Json& message : prompt) {
    if (message.contains("content") && message["content"].is_array())
      message["content"] = joined(message["content"], field, where);
  }
  const auto is_message = [](const Json& message) {
    const auto has_text = [&](const char* name) { return message.contains(name) && message[name].is_string(); };
    return has_text("role") && (has_text("content") || message.contains("tool_calls"));
  };
  const bool messages = prompt.is_array() && !prompt.empty() && std::ranges::all_of(prompt, is_message);
  if (!messages && (!prompt.is_string() || prompt.get_ref<const std::string&>().empty())) {
    throw InputError(
        R"({}: the field "{}" must be some text, or a list of messages with a "role" and a text "content")", where,
        field);
  }
  return prompt;
}

}  // namespace troupe
