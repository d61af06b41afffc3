// This file has the requests and the responses of Anthropic's routes.

#include <troupe/engine/gateway/dialects.hpp>

namespace troupe {
namespace {

/// Adds a message as OpenAI's form has it, in which each result of a tool is a message of its own.
void add_message(const Json& given, Json& messages) {
  const std::string role = text_member(given, "role", "messages");
  const Json content = given.value("content", Json());
  Json message{{"role", role}, {"content", content.is_array() ? "" : text_of_content(content, "messages")}};
  bool has_results = false;
  for (const Json& block : content.is_array() ? content : Json::array()) {
    const std::string type = text_member(block, "type", "messages");
    if (type == "tool_result") {
      has_results = true;
      messages.push_back({{"role", "tool"},
                          {"tool_call_id", text_member(block, "tool_use_id", "messages")},
                          {"content", text_of_content(block.value("content", Json()), "messages")}});
    } else if (type == "tool_use") {
      require_of("messages", block.value("input", Json()).is_object(), "has a tool_use whose input is no object");
      const Json function{{"name", text_member(block, "name", "messages")}, {"arguments", block["input"]}};
      message["tool_calls"].push_back(
          {{"type", "function"}, {"function", function}, {"id", text_member(block, "id", "messages")}});
    } else if (type == "thinking") {
      message["reasoning_content"] =
          message.value("reasoning_content", "") + text_member(block, "thinking", "messages");
    } else {
      const std::string before = message.value("content", "");
      message["content"] = before + (before.empty() ? "" : "\n") + text_of_content(Json::array({block}), "messages");
    }
  }
  if (!has_results || !message.value("content", "").empty()) messages.push_back(std::move(message));
}

void read_tools(RequestFields& fields, Request& request) {
  const Json tools = fields.take("tools");
  require_of("tools", tools.is_null() || tools.is_array(), "must be a list");
  for (const Json& tool : tools) {
    Json function{{"name", text_member(tool, "name", "tools")}};
    require_of("tools", tool.contains("input_schema"), "has a tool without an input_schema, which is not supported");
    if (tool.contains("description")) function["description"] = tool["description"];
    function["parameters"] = tool["input_schema"];
    request.chat.tools.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  RequestFields choice(fields.take("tool_choice"), "tool_choice");
  const Json type = choice.take("type");
  require_of("tool_choice", type.is_null() || type == "auto" || type == "none",
             R"(is not supported, except as "auto" or "none")");
  if (choice.flag("disable_parallel_tool_use")) request.max_calls = 1;
  if (type == "none") request.max_calls = 0;
}

Json blocks_of(const Json& message) {
  Json blocks = Json::array();
  if (message.contains("reasoning_content"))
    blocks.push_back({{"type", "thinking"}, {"thinking", message["reasoning_content"]}, {"signature", ""}});
  if (!message.value("content", "").empty() || !message.contains("tool_calls"))
    blocks.push_back({{"type", "text"}, {"text", message["content"]}});
  for (const Json& call : message.value("tool_calls", Json::array())) {
    blocks.push_back({{"type", "tool_use"},
                      {"id", call["id"]},
                      {"name", call["function"]["name"]},
                      {"input", call["function"]["arguments"]}});
  }
  return blocks;
}

const char* stop_reason(const Reply::Choice& choice) {
  const Stop stop = choice.generated.completion.stop;
  if (stop == Stop::length) return "max_tokens";
  if (choice.message.contains("tool_calls")) return "tool_use";
  return stop == Stop::stop_string ? "stop_sequence" : "end_turn";
}

std::string events_of(Json message) {
  std::string events;
  const auto send = [&](const char* type, Json event) {
    event["type"] = type;
    events += fmt::format("event: {}\ndata: {}\n\n", type, to_text(event));
  };
  Json blocks = std::exchange(message["content"], Json::array());
  const Json end{{"stop_reason", std::exchange(message["stop_reason"], nullptr)},
                 {"stop_sequence", std::exchange(message["stop_sequence"], nullptr)}};
  const Json usage = message["usage"];
  message["usage"]["output_tokens"] = 0;
  send("message_start", {{"message", message}});
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    Json& block = blocks[index];
    const std::string type = block["type"];
    const Json delta = type == "tool_use"
                           ? Json{{"type", "input_json_delta"},
                                  {"partial_json", to_text(std::exchange(block["input"], Json::object()))}}
                           : Json{{"type", type + "_delta"}, {type, std::exchange(block[type], "")}};
    send("content_block_start", {{"index", index}, {"content_block", block}});
    send("content_block_delta", {{"index", index}, {"delta", delta}});
    send("content_block_stop", {{"index", index}});
  }
  send("message_delta", {{"delta", end}, {"usage", usage}});
  send("message_stop", Json::object());
  return events;
}

}  // namespace

void read_anthropic(RequestFields& fields, Request& request) {
  Chat& chat = request.chat;
  if (const Json system = fields.take("system"); !system.is_null())
    chat.messages.push_back({{"role", "system"}, {"content", text_of_content(system, "system")}});
  const Json messages = fields.take("messages");
  require_of("messages", messages.is_array() && !messages.empty(), "must be a list of at least one message");
  for (const Json& message : messages) add_message(message, chat.messages);
  chat.continues = chat.messages.back()["role"] == "assistant";
  read_tools(fields, request);
  if (const Json type = RequestFields(fields.take("thinking"), "thinking").take("type"); !type.is_null())
    chat.arguments["enable_thinking"] = type != "disabled";
  read_sampling(fields, "stop_sequences", request.sampling);
  request.sampling.max_tokens = fields.integer("max_tokens", 1).value_or(0);
  request.stream = fields.flag("stream");
  request.return_token_ids = fields.flag("return_token_ids");
  fields.ignore({"metadata", "service_tier", "cache_control"});
}

HttpServer::Response anthropic_response(const Request& request, const Reply& reply) {
  const Reply::Choice& choice = reply.choices.front();
  const Trajectory& completion = choice.generated.completion;
  Json message{{"id", "msg_" + reply.id},
               {"type", "message"},
               {"role", "assistant"},
               {"model", reply.model},
               {"content", blocks_of(choice.message)},
               {"stop_reason", stop_reason(choice)},
               {"stop_sequence", completion.stop_text.empty() ? Json() : Json(completion.stop_text)},
               {"usage", {{"input_tokens", choice.prompt.size()}, {"output_tokens", completion.tokens.size()}}}};
  if (request.return_token_ids)
    message.update(
        {{"prompt_token_ids", choice.prompt}, {"token_ids", completion.tokens}, {"logprobs", completion.logprobs}});
  if (!request.stream) return {.body = to_text(message)};
  return {.body = events_of(std::move(message)), .content_type = "text/event-stream"};
}

}  // namespace troupe
