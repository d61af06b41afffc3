#include <algorithm>
#include <ranges>

#include <troupe/engine/tools/tool_calls.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
// Arguments go into messages and requests, which must stay within what a JSON parser takes.
constexpr int max_argument_depth = 32;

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

}  // namespace

ParsedTurn parse_turn(std::string_view text, CallFormat format) {
  ParsedTurn turn;
  if (const std::size_t end = text.rfind(thought_close); end != nowhere && format != CallFormat::hermes) {
    turn.content = text.substr(0, end + thought_close.size());
    text.remove_prefix(turn.content.size());
  }
  const auto take = format == CallFormat::hermes  ? take_hermes
                    : format == CallFormat::llama ? take_llama
                                                  : take_mistral;
  const std::string_view rest = take(text, turn);
  turn.content += rest;
  if (!turn.calls.empty()) turn.content = std::string(trim(turn.content));
  return turn;
}

}  // namespace troupe
