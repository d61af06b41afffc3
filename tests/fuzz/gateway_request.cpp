// The input is a path, the body of a request, and what the model then writes.

#include "support/target.hpp"
#include <troupe/engine/gateway/dialects.hpp>
#include <troupe/engine/gateway/keys.hpp>
#include <troupe/engine/gateway/known_replies.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::fuzz {
namespace {

Model make_model() {
  Model model = open_model(fs::path(TROUPE_SOURCE_DIR) / "examples/tiny-model", false);
  model.chat_template =
      "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.reasoning_content }}"
      "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}=";
  return model;
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      join(
          {"/v1/chat/completions",
           R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "1<end>"}]}, {"role": "assistant", "reasoning": "2",
                "content": null, "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{\"a\": 1.0}"}}]}, {"role": "tool", "content": "3"}],
                "tools": [{"type": "function", "function": {"name": "f"}}], "stream": true, "stream_options": {"include_usage": true}, "n": 2, "stop": "4",
                "logprobs": true, "chat_template_kwargs": {"a": 1}})",
           R"(<think>1</think><tool_call>{"name": "f"}</tool_call>)"}),
      join({"/v1/messages",
            R"({"system": "1", "messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "2"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {}}]}, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}],
                "tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "auto"}, "thinking": {"type": "enabled"}, "stream": true})",
            R"({"a": [1]} sk-troupe-1f)"}),
      join({"/v1/completions",
            R"({"prompt": ["12", [1, 2]], "logprobs": 2, "top_p": 0.5, "skip_special_tokens": false})", "3"}),
      join({"/inference/v1/generate",
            R"({"token_ids": [1], "sampling_params": {"stop_token_ids": [2], "logprobs": 1}})", ""})};
}

void run(std::string_view input) {
  static const Model model = make_model();
  static const Dialogue dialogue(model, "auto", std::chrono::year{2026} / 1 / 1);
  const auto [path, body, written] = split<3>(input);
  const ApiRoute route = route_of(path);
  if (route == ApiRoute::unknown || route == ApiRoute::models) return;
  Request request = parse_request(route, without_keys(body));

  Episode episode;
  KnownReplies known(dialogue, episode);
  const Trajectory completion{{1, 11}, {-1, -1}, {0, 0}, {1, 1}, to_valid_utf8(written), Stop::end_token};
  Reply::Choice choice{{1}, {.completion = completion}};
  if (request.prompts.empty()) {
    const auto [ids, digest] = known.prompt_of(request.chat);
    choice.prompt = ids;
    episode.end_turn(episode.begin_turn(choice.prompt), completion);
    choice.message = dialogue.message_of(completion, request.chat.tools);
    known.add(digest, choice.message, 0);
    if (!request.chat.continues) {
      request.chat.messages.insert(request.chat.messages.end(), {choice.message, {{"role", "user"}, {"content", "1"}}});
      const std::vector<std::int32_t> sampled = episode.ids_of(0), next = known.prompt_of(request.chat).ids;
      require(std::ranges::mismatch(sampled, next).in1 == sampled.end(), "a chat goes on from its own reply");
    }
    for (std::size_t i = 0; choice.message.contains("tool_calls") && i < choice.message["tool_calls"].size(); ++i)
      choice.message["tool_calls"][i]["id"] = "a";
  }
  const Reply reply{"1", "model", {choice}};
  const std::string text =
      (is_anthropic(route) ? anthropic_response(request, reply) : openai_response(request, reply, model.tokenizer))
          .body;
  require(request.stream ? text.ends_with("\n\n") : Json::accept(text), "a response is JSON, or a stream of events");
}

}  // namespace troupe::fuzz
