// This file has the responses of OpenAI's routes and of vLLM's token route.

#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Choice = Reply::Choice;

const char* finish_reason(const Choice& choice) {
  if (choice.generated.completion.stop == Stop::length) return "length";
  return choice.message.contains("tool_calls") ? "tool_calls" : "stop";
}

/// Writes the choices of one reply.
class Writer {
 public:
  Writer(const Request& request, const Tokenizer& tokenizer) : request_(request), tokenizer_(tokenizer) {}

  Json choice_of(const Choice& choice, std::size_t index) const {
    Json out{{"index", index}};
    if (request_.route == ApiRoute::chat) out["message"] = message_of(choice);
    if (request_.route == ApiRoute::completions) out["text"] = text_of(choice.generated.completion);
    out["logprobs"] = nullptr;
    if (request_.logprobs)
      out["logprobs"] =
          request_.route == ApiRoute::completions ? columns_of(choice.generated) : entries_of(choice.generated);
    out["finish_reason"] = finish_reason(choice);
    if (request_.return_token_ids || request_.route == ApiRoute::generate)
      out["token_ids"] = choice.generated.completion.tokens;
    if (request_.return_token_ids && request_.route == ApiRoute::completions) out["prompt_token_ids"] = choice.prompt;
    return out;
  }

 private:
  static Json message_of(const Choice& choice) {
    Json message = choice.message;
    // Clients know it under either name.
    if (message.contains("reasoning_content")) message["reasoning"] = Json(message["reasoning_content"]);
    if (!message.contains("tool_calls")) return message;
    if (message.value("content", "").empty()) message["content"] = nullptr;
    for (Json& call : message["tool_calls"]) call["function"]["arguments"] = to_text(call["function"]["arguments"]);
    return message;
  }

  std::string text_of(const Trajectory& completion) const {
    std::string text = completion.text;
    if (request_.keeps_special_tokens) {
      text = completion.as_written();
      if (text.ends_with(completion.stop_text)) text.resize(text.size() - completion.stop_text.size());
    }
    return with_first_space(text, completion, tokenizer_);
  }

  std::string name_of(std::int32_t token) const {
    if (request_.tokens_as_ids || request_.route == ApiRoute::generate) return fmt::format("token_id:{}", token);
    return to_valid_utf8(tokenizer_.token_bytes(token));
  }

  static std::span<const Alternative> alternatives_at(const Generated& generated, std::size_t place) {
    const std::size_t each = generated.alternatives.size() / generated.completion.tokens.size();
    return std::span(generated.alternatives).subspan(place * each, each);
  }

  Json entries_of(const Generated& generated) const {
    const auto entry = [&](std::int32_t token, float logprob) {
      const std::string_view bytes = tokenizer_.token_bytes(token);
      Json out{{"token", name_of(token)},
               {"logprob", logprob},
               {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
      // vLLM has this form from 0.32 on.
      if (request_.route == ApiRoute::generate) out["token_id"] = token;
      return out;
    };
    Json content = Json::array();
    for (std::size_t i = 0; i < generated.completion.tokens.size(); ++i) {
      Json top = Json::array();
      for (const auto [token, logprob] : alternatives_at(generated, i)) top.push_back(entry(token, logprob));
      content.emplace_back(entry(generated.completion.tokens[i], generated.completion.logprobs[i]))["top_logprobs"] =
          std::move(top);
    }
    return {{"content", std::move(content)}};
  }

  Json columns_of(const Generated& generated) const {
    Json tokens = Json::array(), tops = Json::array(), offsets = Json::array();
    std::int64_t characters = 0;
    for (const std::int32_t drawn : generated.completion.tokens) {
      Json& top = tops.emplace_back(Json::object());
      for (const auto [token, logprob] : alternatives_at(generated, tokens.size()))
        top.emplace(name_of(token), logprob);
      tokens.push_back(name_of(drawn));
      offsets.push_back(characters);
      characters +=
          std::ranges::count_if(tokenizer_.token_bytes(drawn), [](char byte) { return (byte & 0xC0) != 0x80; });
    }
    return {{"tokens", tokens},
            {"token_logprobs", generated.completion.logprobs},
            {"top_logprobs", tops},
            {"text_offset", offsets}};
  }

  const Request& request_;
  const Tokenizer& tokenizer_;
};

Json usage_of(const Request& request, const Reply& reply) {
  std::int64_t prompt = 0, cached = 0, completion = 0;
  for (std::int64_t i = 0; i < std::ssize(reply.choices); ++i) {
    const Choice& choice = reply.choices[i];
    completion += std::ssize(choice.generated.completion.tokens);
    if (i % request.choices != 0) continue;
    prompt += std::ssize(choice.prompt);
    cached += choice.generated.cached_tokens;
  }
  return {{"prompt_tokens", prompt},
          {"completion_tokens", completion},
          {"total_tokens", prompt + completion},
          {"prompt_tokens_details", {{"cached_tokens", cached}}}};
}

/// Returns the chunks of a choice. Its reasoning comes first, and its end last.
std::vector<Json> chunks_of(Json choice) {
  if (!choice.contains("message")) return std::vector<Json>(1, choice);
  Json rest = std::move(choice["message"]), start{{"role", "assistant"}};
  choice.erase("message");
  rest.erase("role");
  for (const char* key : {"reasoning_content", "reasoning"}) {
    if (rest.contains(key)) start[key] = rest[key];
    rest.erase(key);
  }
  for (std::size_t i = 0; rest.contains("tool_calls") && i < rest["tool_calls"].size(); ++i)
    rest["tool_calls"][i]["index"] = i;
  const Json index = choice["index"], reason = std::exchange(choice["finish_reason"], nullptr);
  choice["delta"] = std::move(rest);
  return {{{"index", index}, {"delta", start}, {"finish_reason", nullptr}},
          choice,
          {{"index", index}, {"delta", Json::object()}, {"finish_reason", reason}}};
}

}  // namespace

std::string with_first_space(const std::string& text, const Trajectory& completion, const Tokenizer& tokenizer) {
  const bool has_lost_space =
      !text.empty() && !text.starts_with(' ') && tokenizer.token_bytes(completion.tokens.front()).starts_with(' ');
  return has_lost_space ? ' ' + text : text;
}

HttpServer::Response openai_response(const Request& request, const Reply& reply, const Tokenizer& tokenizer) {
  const bool is_chat = request.route == ApiRoute::chat;
  Json body{{"id", (is_chat ? "chatcmpl-" : "cmpl-") + reply.id},
            {"object", !is_chat         ? "text_completion"
                       : request.stream ? "chat.completion.chunk"
                                        : "chat.completion"},
            {"created", static_cast<std::int64_t>(unix_seconds())},
            {"model", reply.model}};
  if (request.route == ApiRoute::generate) body["request_id"] = reply.id;
  if (request.return_token_ids) body["prompt_token_ids"] = reply.choices.front().prompt;
  const Writer writer(request, tokenizer);
  Json choices = Json::array();
  for (const Choice& choice : reply.choices) choices.push_back(writer.choice_of(choice, choices.size()));
  if (!request.stream) {
    body["choices"] = std::move(choices);
    body["usage"] = usage_of(request, reply);
    return {.body = to_text(body)};
  }
  std::string events;
  const auto send = [&](Json parts) {
    body["choices"] = std::move(parts);
    events += fmt::format("data: {}\n\n", to_text(body));
    body.erase("prompt_token_ids");
  };
  for (Json& choice : choices) {
    for (Json& chunk : chunks_of(std::move(choice))) send(Json::array({std::move(chunk)}));
  }
  if (request.streams_usage) {
    body["usage"] = usage_of(request, reply);
    send(Json::array());
  }
  return {.body = events + "data: [DONE]\n\n", .content_type = "text/event-stream"};
}

}  // namespace troupe
