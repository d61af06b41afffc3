#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>
#include <utility>

#include <troupe/engine/tools/tool_calls.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
// Arguments go into messages and requests, which must stay within what a JSON parser takes.
constexpr int max_argument_depth = 32;
constexpr std::size_t max_xml_arguments = 1024;

Json json_or_null(std::string_view text) { return parse_answer(text).value_or(Json()); }

bool is_shallow(const Json& value, int depth = max_argument_depth) {
  if (value.is_primitive()) return true;
  return depth > 0 && std::ranges::all_of(value, [&](const Json& one) { return is_shallow(one, depth - 1); });
}

bool add_call(const Json& call, std::vector<ToolCall>& calls) {
  if (!call.is_object() || !call.value("name", Json()).is_string()) return false;
  Json arguments = call.value("arguments", call.value("parameters", Json::object()));
  if (arguments.is_string()) arguments = json_or_null(arguments.get<std::string>());
  if (!arguments.is_object() || !is_shallow(arguments)) return false;
  calls.push_back({call.at("name"), std::move(arguments)});
  return true;
}

constexpr std::string_view call_open = "<tool_call>", call_close = "</tool_call>", thought_close = "</think>";

/// Returns the length of the JSON that `text` starts with, if a closing tag follows it. A tag within a string is text.
std::size_t json_length(std::string_view text) {
  bool quoted = false;
  for (std::size_t at = 0; at < text.size() && !(quoted && text[at] == '\n'); ++at) {
    if (!quoted && text[at] == '<') return text.substr(at).starts_with(call_close) ? at : nowhere;
    if (text[at] == '"') quoted = !quoted;
    if (quoted && text[at] == '\\') ++at;
  }
  return nowhere;
}

/// `text` starts after <tool_call>. If a call follows, this adds it and takes it off `text`, but for its closing tag.
bool add_json_call(std::string_view& text, std::vector<ToolCall>& calls) {
  const std::size_t length = json_length(text);
  if (length == nowhere || !add_call(json_or_null(text.substr(0, length)), calls)) return false;
  text.remove_prefix(length);
  return true;
}

/// Each of the take functions returns the rest of the text. This one is for calls between <tool_call> tags.
std::string_view take_tagged(std::string_view whole, ParsedTurn& turn, const auto& add) {
  std::size_t done = 0;
  for (std::size_t at = whole.find('<'); at != nowhere; at = whole.find('<', std::max(at + 1, done))) {
    std::string_view text = whole.substr(at);
    if (text.starts_with(thought_close)) {
      // The calls so far were only thought of.
      done = at + thought_close.size();
      turn = {std::string(whole.substr(0, done)), {}};
    } else if (text.starts_with(call_open)) {
      text.remove_prefix(call_open.size());
      if (!add(text, turn.calls)) continue;
      turn.content += whole.substr(done, at - done);
      done = whole.size() - text.size() + call_close.size();
    }
  }
  return whole.substr(done);
}

std::string_view take_llama(std::string_view text, ParsedTurn& turn) {
  constexpr std::string_view tag = "<|python_tag|>";
  const Json call = json_or_null(text.substr(text.starts_with(tag) ? tag.size() : 0));
  // An answer in JSON may have a name too.
  return (call.contains("parameters") || call.contains("arguments")) && add_call(call, turn.calls) ? "" : text;
}

std::string_view take_mistral(std::string_view text, ParsedTurn& turn) {
  constexpr std::string_view tag = "[TOOL_CALLS]", arguments = "[ARGS]";
  const std::size_t start = text.find(tag);
  if (start == nowhere) return text;
  for (const auto part : std::views::split(text.substr(start + tag.size()), tag)) {
    const std::string_view piece(part.begin(), part.end());
    if (const Json calls = json_or_null(piece); calls.is_array()) {
      for (const Json& call : calls) add_call(call, turn.calls);
    } else if (const std::size_t at = piece.find(arguments); at != nowhere) {
      add_call({{"name", piece.substr(0, piece.find('['))}, {"arguments", piece.substr(at + arguments.size())}},
               turn.calls);
    }
  }
  return turn.calls.empty() ? text : text.substr(0, start);
}

/// Whether a parameter's schema names this type, also among others.
bool admits(const Json& schema, const Json& type) {
  if (!schema.is_object()) return false;
  const auto any = [&](const char* key, const auto& test) {
    return std::ranges::any_of(schema.value(key, Json()), test);
  };
  const auto in_choice = [&](const Json& choice) { return admits(choice, type); };
  return any("type", [&](const Json& one) { return one == type; }) || any("anyOf", in_choice) ||
         any("oneOf", in_choice) || (type == "null" && schema.value("nullable", Json()) == true) ||
         (type == "string" && any("enum", [](const Json& one) { return one.is_string(); }));
}

Json parameter_schema(const Json& schemas, std::string_view function, const std::string& parameter) {
  const auto path = Json::json_pointer("/function/parameters/properties") / parameter;
  for (const Json& tool : schemas) {
    if (tool.at("function").at("name") == function && tool.contains(path)) return tool.at(path);
  }
  return {};
}

/// The template writes a string as it is, a list or an object as JSON, and any other value as Python prints it.
Json typed_value(std::string_view text, const Json& schema) {
  const std::string_view word = trim(text);
  if ((word == "None" || word == "null") && (admits(schema, "null") || !admits(schema, "string"))) return nullptr;
  if (admits(schema, "string")) return text;
  if (word == "True" || word == "False") return word == "True";
  return parse_answer(text).value_or(Json(text));
}

/// Takes the white space off the start of `text`, and returns whether the tag comes next.
bool comes_next(std::string_view& text, std::string_view tag) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
  return text.starts_with(tag);
}

bool skip(std::string_view& text, std::string_view tag) {
  if (!comes_next(text, tag)) return false;
  text.remove_prefix(tag.size());
  return true;
}

/// Takes `text` up to and with the `end` tag, and returns what came before that. It gives up where a call ends or
/// another begins, so an unclosed value swallows no other call, and no text is searched more than twice.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view end) {
  for (std::size_t at = text.find_first_of("<>"); at != nowhere; at = text.find_first_of("<>", at + 1)) {
    const auto has_pair = [rest = text.substr(at)](std::string_view first, std::string_view second) {
      std::string_view after = rest;
      return skip(after, first) && comes_next(after, second);
    };
    if (text.substr(at).starts_with(end)) return std::exchange(text, text.substr(at + end.size())).substr(0, at);
    if (has_pair("</function>", call_close) || has_pair(call_open, "<function=")) break;
  }
  return std::nullopt;
}

/// Does for the XML-like form what add_json_call() does.
bool add_xml_call(const Json& schemas, std::string_view& text, std::vector<ToolCall>& calls) {
  const auto name = skip(text, "<function=") ? take_until(text, ">") : std::nullopt;
  if (!name) return false;
  Json arguments = Json::object();
  while (skip(text, "<parameter=")) {
    const auto key = take_until(text, ">");
    auto value = take_until(text, "</parameter>");
    if (!key || !value || arguments.size() == max_xml_arguments) return false;
    if (value->starts_with('\n')) value->remove_prefix(1);
    if (value->ends_with('\n')) value->remove_suffix(1);
    const std::string parameter(trim(*key));
    arguments[parameter] = typed_value(*value, parameter_schema(schemas, trim(*name), parameter));
  }
  return skip(text, "</function>") && comes_next(text, call_close) &&
         add_call({{"name", trim(*name)}, {"arguments", arguments}}, calls);
}

}  // namespace

ParsedTurn parse_turn(std::string_view text, CallFormat format, const Json& schemas) {
  ParsedTurn turn;
  if (format == CallFormat::hermes) {
    text = take_tagged(text, turn, add_json_call);
  } else if (format == CallFormat::qwen_xml) {
    text = take_tagged(text, turn, std::bind_front(add_xml_call, std::cref(schemas)));
  } else {
    if (const std::size_t end = text.rfind(thought_close); end != nowhere) {
      turn.content = text.substr(0, end + thought_close.size());
      text.remove_prefix(turn.content.size());
    }
    text = (format == CallFormat::llama ? take_llama : take_mistral)(text, turn);
  }
  turn.content += text;
  if (!turn.calls.empty()) turn.content = std::string(trim(turn.content));
  return turn;
}

}  // namespace troupe
