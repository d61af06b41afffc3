#include <algorithm>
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

/// The length of the JSON that `text` starts with, if a closing tag follows it. A tag within a string is text.
std::size_t json_length(std::string_view text) {
  bool quoted = false;
  for (std::size_t at = 0; at < text.size() && !(quoted && text[at] == '\n'); ++at) {
    if (!quoted && text[at] == '<') return text.substr(at).starts_with(call_close) ? at : nowhere;
    if (text[at] == '"') quoted = !quoted;
    if (quoted && text[at] == '\\') ++at;
  }
  return nowhere;
}

/// Each returns the rest of the text.
std::string_view take_hermes(std::string_view whole, ParsedTurn& turn) {
  std::size_t done = 0;
  for (std::size_t at = whole.find('<'); at != nowhere; at = whole.find('<', std::max(at + 1, done))) {
    const std::string_view text = whole.substr(at);
    if (text.starts_with(thought_close)) {
      // The calls so far were only thought of.
      done = at + thought_close.size();
      turn = {std::string(whole.substr(0, done)), {}};
    } else if (text.starts_with(call_open)) {
      const std::size_t length = json_length(text.substr(call_open.size()));
      if (length == nowhere || !add_call(json_or_null(text.substr(call_open.size(), length)), turn.calls)) continue;
      turn.content += whole.substr(done, at - done);
      done = at + call_open.size() + length + call_close.size();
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

/// Takes a tag, and the white space before it, off the start of `text`.
bool skip(std::string_view& text, std::string_view tag) {
  const std::size_t start = text.find_first_not_of(" \t\r\n");
  if (start == nowhere || !text.substr(start).starts_with(tag)) return false;
  text.remove_prefix(start + tag.size());
  return true;
}

/// Takes `text` up to and with `end`, and returns what came before that. If there is no end, it takes all.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view end) {
  const std::size_t length = text.find(end);
  const std::string_view whole =
      std::exchange(text, length == nowhere ? text.substr(text.size()) : text.substr(length + end.size()));
  return length == nowhere ? std::nullopt : std::optional(whole.substr(0, length));
}

/// `text` starts after <tool_call>, and loses all that has been read, so that no text is searched twice.
bool add_xml_call(std::string_view& text, const Json& schemas, std::vector<ToolCall>& calls) {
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
  return skip(text, "</function>") && skip(text, call_close) &&
         add_call({{"name", trim(*name)}, {"arguments", arguments}}, calls);
}

std::string_view take_xml(std::string_view text, const Json& schemas, ParsedTurn& turn) {
  for (std::string_view rest = text; take_until(rest, call_open);) {
    const std::size_t before = text.size() - rest.size() - call_open.size();
    if (!add_xml_call(rest, schemas, turn.calls)) continue;
    turn.content += std::exchange(text, rest).substr(0, before);
  }
  return text;
}

}  // namespace

ParsedTurn parse_turn(std::string_view text, CallFormat format, const Json& schemas) {
  ParsedTurn turn;
  if (const std::size_t end = text.rfind(thought_close); end != nowhere && format != CallFormat::hermes) {
    turn.content = text.substr(0, end + thought_close.size());
    text.remove_prefix(turn.content.size());
  }
  const auto take = format == CallFormat::hermes  ? take_hermes
                    : format == CallFormat::llama ? take_llama
                                                  : take_mistral;
  const std::string_view rest = format == CallFormat::qwen_xml ? take_xml(text, schemas, turn) : take(text, turn);
  turn.content += rest;
  if (!turn.calls.empty()) turn.content = std::string(trim(turn.content));
  return turn;
}

}  // namespace troupe
