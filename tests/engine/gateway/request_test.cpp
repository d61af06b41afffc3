#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/refusals.hpp"
#include <troupe/engine/gateway/keys.hpp>
#include <troupe/engine/gateway/request.hpp>
#include <troupe/io/calls/call.hpp>

using namespace troupe;
using Catch::Matchers::StartsWith;

TEST_CASE("a conversation with a tool is the same chat in OpenAI's dialect and in Anthropic's") {
  const Request openai = parse_request(route_of("/v1/chat/completions"), R"({"max_tokens": 9, "stop": "END",
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}],
    "messages": [
      {"role": "system", "content": "Be brief."},
      {"role": "user", "content": [{"type": "text", "text": "1 + 2"}, {"type": "text", "text": "Add."}]},
      {"role": "assistant", "content": "Well.", "tool_calls": [
        {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}}]},
      {"role": "tool", "tool_call_id": "c1", "content": "3"}]})");
  const Request anthropic = parse_request(route_of("/v1/messages"), R"({"max_tokens": 9, "stop_sequences": ["END"],
    "tools": [{"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}],
    "system": "Be brief.",
    "messages": [
      {"role": "user", "content": "1 + 2\nAdd."},
      {"role": "assistant", "content": [
        {"type": "text", "text": "Well."}, {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}]},
      {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "3"}]}]})");
  const auto unordered = [](const Json& value) { return nlohmann::json(value); };
  REQUIRE(openai.chat.messages.size() == 4);
  CHECK(unordered(openai.chat.messages) == unordered(anthropic.chat.messages));
  CHECK(unordered(openai.chat.tools) == unordered(anthropic.chat.tools));
  CHECK(openai.sampling.max_tokens == 9);
  CHECK(anthropic.sampling.max_tokens == 9);
}

TEST_CASE("a parameter that would change the result is refused by name, unless it asks for nothing") {
  const auto refusal = [](const std::string& name, const Json& value) {
    const Json body{{"messages", {{{"role", "user"}, {"content", "Hi"}}}}, {name, value}};
    return test::refusal([&] { parse_request(ApiRoute::chat, to_text(body)); });
  };
  using Case = std::tuple<std::string, Json, Json>;
  const auto [name, idle, other] =
      GENERATE(Case{"frequency_penalty", 0, 0.5}, Case{"logit_bias", Json::object(), {{"7", 1}}},
               Case{"response_format", {{"type", "text"}}, {{"type", "json_object"}}},
               Case{"n", Request::max_choices, Request::max_choices + 1});
  CHECK(refusal(name, idle) == "it was accepted");
  CHECK_THAT(refusal(name, other), StartsWith(excerpt(name) + ' '));
}

TEST_CASE("each key is new, and its secret is taken out of any text") {
  const std::string first = make_key(), second = make_key();
  CHECK(first != second);
  CHECK(without_keys("key=" + first + second + "!") == "key=sk-troupe-...sk-troupe-...!");
  CHECK(without_keys(first.substr(0, first.size() / 2)) == "sk-troupe-...");
  CHECK(without_keys("no sk-troupe-") == "no sk-troupe-");
}
