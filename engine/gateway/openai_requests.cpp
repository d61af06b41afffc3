// This file has the requests of OpenAI's routes and of vLLM's token route.

#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/text/template_arguments.hpp>

namespace troupe {
namespace {

Json call_from(const Json& given) {
  require_of("messages", given.contains("function"), "has a tool call without a \"function\"");
  const std::string name = text_member(given["function"], "name", "messages");
  Json arguments = given["function"].value("arguments", Json());
  if (arguments.is_null() || (arguments.is_string() && arguments.get<std::string>().empty()))
    arguments = Json::object();
  // Templates take an object.
  if (arguments.is_string()) arguments = parse_answer(arguments.get<std::string>()).value_or(Json());
  require_of("messages", arguments.is_object(), "has a tool call whose arguments are no JSON object");
  Json call{{"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
  if (given.contains("id") && !given["id"].is_null()) call["id"] = text_member(given, "id", "messages");
  return call;
}

/// Clients send back all members of a reply, so any that a template has no use for are left behind.
Json message_from(const Json& given) {
  std::string role = text_member(given, "role", "messages");
  if (role == "developer") role = "system";
  Json message{{"role", role}, {"content", text_of_content(given.value("content", Json()), "messages")}};
  const auto has = [&](const char* key) { return given.contains(key) && !given[key].is_null(); };
  for (const char* key : {"name", "tool_call_id"}) {
    if (has(key)) message[key] = text_member(given, key, "messages");
  }
  for (const char* key : {"reasoning", "reasoning_content"}) {
    if (has(key)) message["reasoning_content"] = text_member(given, key, "messages");
  }
  require_of("messages", !has("function_call") && !has("audio"),
             "has a function_call or audio, which are not supported");
  const Json calls = given.value("tool_calls", Json());
  require_of("messages", calls.is_null() || calls.is_array(), "has tool_calls that are no list");
  for (const Json& call : calls) message["tool_calls"].push_back(call_from(call));
  return message;
}

void read_chat(RequestFields& fields, Request& request) {
  Chat& chat = request.chat;
  const Json messages = fields.take("messages"), tools = fields.take("tools"), choice = fields.take("tool_choice");
  require_of("messages", messages.is_array() && !messages.empty(), "must be a list of at least one message");
  for (const Json& message : messages) chat.messages.push_back(message_from(message));
  require_of("tools", tools.is_null() || tools.is_array(), "must be a list");
  for (const Json& tool : tools) {
    require_of("tools", tool.contains("function"), "has a tool that is no function, which is not supported");
    text_member(tool["function"], "name", "tools");
    chat.tools.push_back(tool);
  }
  require_of("tool_choice", choice.is_null() || choice == "auto" || choice == "none",
             R"(is not supported, except as "auto" or "none")");
  if (!fields.flag("parallel_tool_calls", true)) request.max_calls = 1;
  if (choice == "none") request.max_calls = 0;
  chat.arguments = fields.take("chat_template_kwargs");
  if (!chat.arguments.is_null()) check_template_arguments(chat.arguments, "chat_template_kwargs");
  for (const char* name : {"tools", "continue_final_message"}) {
    require_of("chat_template_kwargs", !chat.arguments.contains(name),
               fmt::format("cannot hold \"{}\". Give that as a parameter of its own", name));
  }
  chat.continues = fields.flag("continue_final_message");
  require_of("continue_final_message", !chat.continues || chat.messages.back()["role"] == "assistant",
             "needs a last message of the assistant");
  require_of("add_generation_prompt", fields.flag("add_generation_prompt", true) || chat.continues,
             "can be false only with continue_final_message");
  request.logprobs = fields.flag("logprobs");
  request.sampling.alternatives = fields.integer("top_logprobs", 0, Request::max_alternatives).value_or(0);
  request.sampling.max_tokens = fields.integer("max_completion_tokens", 1).value_or(0);
  fields.allow_only({{"response_format", {{"type", "text"}}},
                     {"modalities", Json::array({"text"})},
                     {"skip_special_tokens", true},
                     {"add_special_tokens", false}});
}

bool is_id_list(const Json& list) {
  return list.is_array() &&
         std::ranges::all_of(list, [](const Json& id) { return id.is_number_integer() && id >= 0 && id <= INT32_MAX; });
}

/// These two routes give the number of alternatives as `logprobs`.
void read_logprob_count(RequestFields& fields, Request& request) {
  const auto count = fields.integer("logprobs", 0, Request::max_alternatives);
  request.logprobs = count.has_value();
  request.sampling.alternatives = count.value_or(0);
}

void read_completions(RequestFields& fields, Request& request) {
  const Json prompt = fields.take("prompt");
  request.prompts =
      prompt.is_array() && !is_id_list(prompt) ? prompt.get<std::vector<Json>>() : std::vector<Json>(1, prompt);
  for (const Json& one : request.prompts)
    require_of("prompt", one.is_string() || is_id_list(one),
               "must be a text or a list of token ids, or a list of those");
  read_logprob_count(fields, request);
  request.add_special_tokens = fields.flag("add_special_tokens", true);
  request.keeps_special_tokens = !fields.flag("skip_special_tokens", true);
  fields.allow_only({{"best_of", 1}, {"suffix", ""}});
}

/// Reads what all three routes have in common.
void read_choices(RequestFields& fields, Request& request) {
  Sampling& sampling = request.sampling;
  read_sampling(fields, "stop", sampling);
  if (const auto limit = fields.integer("max_tokens", 1); sampling.max_tokens == 0)
    sampling.max_tokens = limit.value_or(0);
  request.choices = fields.integer("n", 1, Request::max_choices).value_or(1);
  require_of("n", request.choices * std::ssize(request.prompts) <= Request::max_choices,
             fmt::format("times the number of prompts must be at most {}", Request::max_choices));
  request.seed = fields.integer("seed", INT64_MIN);
  sampling.ignore_eos = fields.flag("ignore_eos");
  if (const Json ids = fields.take("stop_token_ids"); !ids.is_null()) {
    require_of("stop_token_ids", is_id_list(ids) && std::ssize(ids) <= Request::max_stops,
               fmt::format("must be a list of at most {} ids", Request::max_stops));
    sampling.stop_tokens = ids.get<std::vector<std::int32_t>>();
  }
  fields.allow_only({{"frequency_penalty", 0},
                     {"presence_penalty", 0},
                     {"repetition_penalty", 1},
                     {"min_tokens", 0},
                     {"logit_bias", Json::object()},
                     {"echo", false},
                     {"include_stop_str_in_output", false}});
}

void read_generate(RequestFields& fields, Request& request) {
  request.prompts.push_back(fields.take("token_ids"));
  require_of("token_ids", is_id_list(request.prompts.front()), "must be a list of token ids");
  RequestFields sampling(fields.take("sampling_params"), "sampling_params");
  read_logprob_count(sampling, request);
  read_choices(sampling, request);
  sampling.ignore({"skip_special_tokens", "detokenize", "output_kind", "return_token_ids"});
  sampling.finish();
  fields.allow_only({{"stream", false}});
}

}  // namespace

void read_openai(RequestFields& fields, Request& request) {
  fields.ignore({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
                 "prompt_cache_retention", "request_id", "priority", "cache_salt"});
  request.return_token_ids = fields.flag("return_token_ids");
  request.tokens_as_ids = fields.flag("return_tokens_as_token_ids");
  if (request.route == ApiRoute::generate) return read_generate(fields, request);
  (request.route == ApiRoute::chat ? read_chat : read_completions)(fields, request);
  read_choices(fields, request);
  request.stream = fields.flag("stream");
  request.streams_usage = RequestFields(fields.take("stream_options"), "stream_options").flag("include_usage");
}

}  // namespace troupe
