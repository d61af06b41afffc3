#include <future>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/hub.hpp"
#include "support/refusals.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/text/chat_template.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string render_folder(const test::TempDir& dir, std::string_view arguments = {}) {
  const auto chat = ChatTemplate::from_files(ModelFiles(dir.path()), arguments);
  return chat ? chat->render(Json::array(), true) : "no template";
}

}  // namespace

TEST_CASE("published templates render as in transformers") {
  const Json models = read_json_object(test::shared_file("chat_renders.json"));
  int count = 0;
  for (const auto& [name, model] : models.items()) {
    ChatTemplate chat(model["template"].get<std::string>(), name, model["special_tokens"]);
    chat.fix_date(std::chrono::year(2025) / 12 / 17);
    for (const Json& example : model["cases"]) {
      INFO(name << ": " << example["description"]);
      CHECK(chat.render(example["messages"], example["add_generation_prompt"], example.value("tools", Json())) ==
            example["expected"].get<std::string>());
      ++count;
    }
  }
  CHECK(count == 113);
}

TEST_CASE("the template file wins over the tokenizer's config") {
  const test::TempDir dir;
  CHECK(render_folder(dir) == "no template");
  write_file(dir / "tokenizer_config.json", R"({"chat_template": null})");
  CHECK(render_folder(dir) == "no template");
  write_file(dir / "tokenizer_config.json", R"({"chat_template": "config"})");
  CHECK(render_folder(dir) == "config");
  write_file(dir / "chat_template.jinja", "file\n");
  CHECK(render_folder(dir) == "file");
  write_file(dir / "chat_template.jinja", "\n{% include 'other' %}");
  CHECK_THROWS_WITH(render_folder(dir), ContainsSubstring("chat_template.jinja, line 2"));
}

TEST_CASE("of named templates, the one for tools is used with tools") {
  const test::TempDir dir;
  write_file(dir / "tokenizer_config.json", R"({"chat_template": [
    {"name": "tool_use", "template": "{{ tools }}"}, {"name": "default", "template": "plain"}]})");
  CHECK(render_folder(dir) == "plain");
  CHECK(render_folder(dir, R"({"tools": [1]})") == "[1]");
  write_file(dir / "tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})");
  CHECK_THROWS_WITH(render_folder(dir), ContainsSubstring("named 'default'"));
  write_file(dir / "tokenizer_config.json", R"({"chat_template": 7})");
  CHECK_THROWS_AS(render_folder(dir), InputError);
}

TEST_CASE("special tokens come from both files, as strings or objects") {
  const test::TempDir dir;
  write_file(dir / "chat_template.jinja", "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token is defined }}");
  write_file(dir / "special_tokens_map.json", R"({"eos_token": "<old>", "pad_token": {"content": "<pad>"}})");
  Json config = Json::parse(R"({"bos_token": {"content": "<s>"}, "eos_token": "<new>", "unk_token": null})");
  write_json(dir / "tokenizer_config.json", config);
  CHECK(render_folder(dir) == "<s><old><pad>False");
  config["added_tokens_decoder"] = Json::object();
  write_json(dir / "tokenizer_config.json", config);
  CHECK(render_folder(dir) == "<s><new><pad>False");
  CHECK(render_folder(dir, R"({"bos_token": ""})") == "<new><pad>False");
}

TEST_CASE("arguments reach each rendering, and what a call gives wins over them") {
  const test::TempDir dir;
  write_file(dir / "chat_template.jinja", "{{ mode }} {{ tools | tojson }}");
  const ChatTemplate chat = ChatTemplate::from_files(ModelFiles(dir.path()), R"({"mode": false, "tools": [{"a": 1}]})")
                                .value_or(ChatTemplate("", "none"));
  CHECK(chat.render(Json::array(), true) == R"(False [{"a": 1}])");
  CHECK(chat.render(Json::array(), true, Json::parse(R"([{"b": 2}])")) == R"(False [{"b": 2}])");
  CHECK_THAT(test::refusal([&] { chat.render(Json::array(), true, Json::object()); }),
             ContainsSubstring("list of objects"));
}

TEST_CASE("a long conversation renders alike on two threads") {
  const Json config = read_json_object(test::smollm2_folder() / "tokenizer_config.json");
  const ChatTemplate chat(config["chat_template"].get<std::string>(), "SmolLM2");
  Json messages = Json::array();
  for (int turn = 0; turn < 4000; ++turn) {
    messages.push_back({{"role", turn % 2 == 0 ? "user" : "assistant"}, {"content", std::string(1000, 'a')}});
  }
  auto other = std::async(std::launch::async, [&] { return chat.render(messages, true); });
  const std::string prompt = chat.render(messages, true);
  CHECK(prompt.size() > 4'000'000);
  CHECK((other.get() == prompt));
}

TEST_CASE("a message that is cut inside a character gives a valid prompt") {
  const ChatTemplate chat("{{ messages[0].content }}", "inline");
  CHECK(chat.render(Json::array({{{"content", "a\xF0\x9F"}}}), false) == "a\uFFFD");
  CHECK_THROWS_AS(chat.render("text", false), InputError);
}

TEST_CASE("a folder has a limit on its special tokens") {
  const test::TempDir dir;
  write_file(dir / "tokenizer_config.json",
             R"({"chat_template": "", )" + test::listed(R"("#_token": "a")", 1025) + '}');
  CHECK_THAT(test::refusal([&] { render_folder(dir); }), ContainsSubstring("over 1024 special tokens"));
}
