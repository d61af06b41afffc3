#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/json.hpp>

namespace troupe {

enum class CallFormat : std::uint8_t {
  /// A call is <tool_call>{"name": "f", "arguments": {}}</tool_call>, any number of times.
  hermes,
  /// A call is {"name": "f", "parameters": {}}, as the whole turn.
  llama,
  /// Calls are [TOOL_CALLS] [{"name": "f", "arguments": {}}], or [TOOL_CALLS]f[ARGS]{} any number of times.
  mistral,
  /// A call is <tool_call><function=f><parameter=a>1</parameter></function></tool_call>, any number of times.
  qwen_xml,
};

inline constexpr std::array call_formats{CallFormat::hermes, CallFormat::llama, CallFormat::mistral,
                                         CallFormat::qwen_xml};

constexpr std::string_view name_of(CallFormat format) {
  if (format == CallFormat::hermes) return "hermes";
  if (format == CallFormat::qwen_xml) return "qwen_xml";
  return format == CallFormat::llama ? "llama" : "mistral";
}

struct ToolCall {
  std::string name;
  /// The arguments are a JSON object.
  Json arguments;
};

struct ParsedTurn {
  /// This is all of the text that is no call.
  std::string content;
  std::vector<ToolCall> calls;
};

/// `text` has its special tokens, but not the one that ends it. A malformed call is content, as is one that the model
/// only thinks of before a </think>. Where a format writes every argument as bare text, the tools' `schemas` give its
/// type.
ParsedTurn parse_turn(std::string_view text, CallFormat format, const Json& schemas = Json::array());

}  // namespace troupe
