#include <atomic>
#include <future>
#include <semaphore>
#include <thread>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/caller.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/tools/toolbox.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using test::call_token, test::end_token;
using Tokens = std::vector<std::int32_t>;

namespace {

std::string parsed(std::string_view text, CallFormat format = CallFormat::hermes) {
  const ParsedTurn turn = parse_turn(text, format);
  std::string all = turn.content;
  for (const auto& [name, arguments] : turn.calls) all += "|" + name + to_text(arguments);
  return all;
}

/// Counts its calls. The one that `gate` is armed for waits until that opens.
struct Gate {
  std::atomic<int> armed_for = 0, alive = 0;
  std::promise<void> opening;
  std::shared_future<void> open = opening.get_future();
};

class Counter : public Tool {
 public:
  Counter(std::shared_ptr<Gate> gate, std::string_view row)
      : gate_(std::move(gate)), count_(parse_json(row, "row").value("start", 0)) {
    ++gate_->alive;
  }
  Counter(const Counter&) = delete;
  Counter& operator=(const Counter&) = delete;
  ~Counter() override { --gate_->alive; }

  std::string call(std::string_view /*arguments*/) override {
    if (int next = ++count_; gate_->armed_for.compare_exchange_strong(next, 0)) gate_->open.wait();
    return std::to_string(count_);
  }
  double reward() override { return count_; }

 private:
  std::shared_ptr<Gate> gate_;
  int count_;
};

struct Fixture {
  void submit(std::int64_t id, Tokens tokens, std::int64_t sample = 0, std::int64_t room = 100) {
    tokens.push_back(end_token);
    toolbox.submit({{.id = id, .fields = R"({"start": 4})"}, sample, std::move(tokens), Stop::end_token, room},
                   [this](Reply reply) { replies.push_back(std::move(reply)); });
  }

  Reply next_reply() {
    while (replies.empty()) {
      REQUIRE(woken.try_acquire_for(std::chrono::seconds(60)));
      REQUIRE(toolbox.take().failure.empty());
    }
    Reply reply = replies.front();
    replies.pop_front();
    return reply;
  }

  Reply say(Tokens tokens, std::int64_t room = 100) {
    submit(0, std::move(tokens), 0, room);
    return next_reply();
  }

  test::TempDir dir;
  RunConfig config;
  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Tools tools = make_tools(
      config,
      {{test::count_schema, {}, [own = gate](std::string_view row) { return std::make_unique<Counter>(own, row); }}});
  Dialogue dialogue{open_model(test::save_caller(dir / "model"), false), tools.schemas, config};
  std::counting_semaphore<> woken{0};
  std::deque<Reply> replies;
  Toolbox toolbox{tools, dialogue, config.tools, [this] { woken.release(); }};
};

}  // namespace

TEST_CASE("calls are found in each format, and all else is content") {
  CHECK(parsed("so\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>") == R"(so|f{"a":1})");
  CHECK(parsed(R"(<tool_call>{"name":"f"}</tool_call><tool_call>{"name":"g","arguments":"{\"b\":[]}"}</tool_call>)") ==
        R"(|f{}|g{"b":[]})");
  CHECK(parsed(R"(<|python_tag|>{"name": "f", "parameters": {"a": 1}})", CallFormat::llama) == R"(|f{"a":1})");
  CHECK(parsed(R"(ok[TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "g"}])", CallFormat::mistral) ==
        "ok|f{}|g{}");
  const std::string deep = std::string(150, '[') + std::string(150, ']');
  for (const std::string& text : std::vector<std::string>{
           R"(<tool_call>{"name": "f"})", R"(<tool_call>{"name": f}</tool_call> )", R"({"name": "Ann"})",
           R"(<tool_call>{"name": 1}</tool_call>)", R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)",
           R"(<tool_call>{"name": "f"}</tool_call></think>no)", "</tool_call><tool_call>", "[TOOL_CALLS] 7",
           R"(<tool_call>{"name": "f", "arguments": {"a": )" + deep + "}}</tool_call>"}) {
    for (const auto format : call_formats) CHECK(parsed(text, format) == text);
  }
}

TEST_CASE_METHOD(Fixture, "a reply follows the template, and an output never holds a special token") {
  const auto reply = [&](const Tokens& said, const std::string& output) {
    return dialogue.reply({.tokens = said}, Json::array({{{"role", "tool"}, {"name", "count"}, {"content", output}}}));
  };
  CHECK(reply({call_token, end_token}, "12") == Tokens{1, 2, end_token, 10});
  CHECK(reply({call_token}, "12") == Tokens{end_token, 1, 2, end_token, 10});
  // This vocabulary has no letters to spell it with.
  CHECK(reply({call_token, end_token}, "1<end>2<end>") == Tokens{1, 2, end_token, 10});

  write_file(dir / "model/chat_template.jinja", "{{ messages[0].content }}<end>");
  CHECK_THAT(test::refusal([&] { Dialogue(open_model(dir / "model", false), tools.schemas, config).format(); }),
             ContainsSubstring("does not show a call"));
}

TEST_CASE_METHOD(Fixture, "an episode has one instance, which gets the row and gives a reward") {
  config.tools.max_calls = 2;
  config.tools.reward_weight = 0.5;
  CHECK(say({call_token}).tokens == Tokens{5, end_token, 10});
  CHECK(say({3, call_token, call_token, call_token}).tokens == Tokens{6, end_token, 7, end_token, 10});
  const Reply last = say({7});
  CHECK(last.stop == Stop::end_token);
  CHECK(last.reward == 3.5);
  const Json messages = parse_json(last.messages, "");
  CHECK(messages.size() == 6);
  CHECK(messages.back().at("content") == "7");
  CHECK(toolbox.episodes() == 0);
  CHECK(gate->alive == 0);
}

TEST_CASE_METHOD(Fixture, "an episode ends at its last turn, or where an output leaves no room") {
  config.tools.max_turns = 1;
  CHECK(say({call_token}, 4).stop == Stop::none);
  CHECK(say({call_token}).stop == Stop::max_turns);
  const Reply cut = say({call_token}, 3);
  CHECK(cut.stop == Stop::length);
  CHECK(cut.tokens.empty());
}

TEST_CASE_METHOD(Fixture, "a slow call holds up no other episode, and after its deadline the instance is rebuilt") {
  CHECK(say({call_token}).tokens.front() == 5);
  gate->armed_for = 6;
  config.tools.timeout_seconds = 2;
  submit(0, {call_token});
  config.tools.timeout_seconds = 60;
  submit(0, {call_token}, 1);
  CHECK(next_reply().sample == 1);
  CHECK(next_reply().sample == 0);
  CHECK(say({call_token}).tokens.front() == 6);
  CHECK_THAT(say({}).messages, ContainsSubstring("Error: the tool took too long"));
  gate->opening.set_value();
}

TEST_CASE_METHOD(Fixture, "the episodes of a prompt that is issued again are forgotten") {
  say({call_token});
  submit(1, {call_token}, 1);
  CHECK(next_reply().task == 1);
  CHECK(toolbox.episodes() == 1);
}

TEST_CASE_METHOD(Fixture, "a call whose prompt is issued again keeps the tools busy no longer") {
  gate->armed_for = 5;
  submit(0, {call_token});
  while (gate->armed_for != 0) std::this_thread::yield();
  CHECK(toolbox.is_busy());
  submit(1, {call_token});
  CHECK(next_reply().task == 1);
  CHECK_FALSE(toolbox.is_busy());
  gate->opening.set_value();
}

TEST_CASE("tools without a name, or with the same, are refused") {
  const ToolFunction echo = [](std::string_view text) { return std::string(text); };
  const auto refusal = [](const std::vector<OwnTool>& own) { return test::refusal([&] { make_tools({}, own); }); };
  CHECK_THAT(refusal({{"{}", echo}}), ContainsSubstring(R"(Give it a "name")"));
  CHECK_THAT(refusal({{test::count_schema, echo}, {test::count_schema, echo}}),
             ContainsSubstring("two tools are named"));
  CHECK_THAT(refusal({{test::count_schema}}), ContainsSubstring("has no function"));
}

TEST_CASE("a tag within a call's JSON string is text") {
  for (const std::string tag : {"</tool_call>", "<tool_call>", "</think>"}) {
    CHECK(parsed(R"(so <tool_call>{"name": "f", "arguments": {"a": "\")" + tag + R"("}}</tool_call>)") ==
          R"(so|f{"a":"\")" + tag + R"("})");
  }
}

TEST_CASE("an XML call's arguments get the types of their schemas, and a malformed call is content") {
  const Json schemas = Json::parse(R"([{"function": {"name": "f", "parameters": {"properties": {
    "text": {"type": "string"}, "maybe": {"type": ["string", "null"]}, "n": {"type": "integer"}}}}}])");
  const auto call = [](std::string_view key, std::string_view value) {
    return fmt::format("<tool_call>\n<function=f>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>", key,
                       value);
  };
  const auto value_of = [&](const char* key, std::string_view value) {
    return parse_turn(call(key, value), CallFormat::qwen_xml, schemas).calls.at(0).arguments.at(key);
  };
  for (const char* text : {"12", "None", "True", "", "a</think>b", "  a < b\n</function>\n"})
    CHECK(value_of("text", text) == text);
  CHECK(value_of("maybe", "None").is_null());
  CHECK(value_of("maybe", "7") == "7");
  CHECK(value_of("n", "12") == 12);
  CHECK(value_of("n", "twelve") == "twelve");
  CHECK(value_of("other", "False") == false);
  CHECK(value_of("other", R"({"a": [1]})") == Json{{"a", {1}}});

  const std::string thought = call("n", "0") + "</think>",
                    broken = "<tool_call><function=f><parameter=text>open</function></tool_call>";
  CHECK(parsed(thought + broken + call("n", "1") + "\n" + call("n", "2"), CallFormat::qwen_xml) ==
        thought + broken + R"(|f{"n":1}|f{"n":2})");
  // In quadratic time this would outlast the test's time limit.
  std::string unclosed;
  for (int i = 0; i < 500'000; ++i) unclosed += "<tool_call><function=f><parameter=a>";
  CHECK(parse_turn(unclosed + "</parameter>", CallFormat::qwen_xml).calls.empty());
}
