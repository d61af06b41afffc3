#include <atomic>
#include <future>
#include <semaphore>
#include <thread>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/caller.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/tools/toolbox.hpp>
#include <troupe/io/text/plain_text.hpp>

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

/// Stands in for the sampler of one task, whose turns a test gives.
struct Fixture {
  void begin(std::int64_t samples = 1) {
    episodes.assign({{.samples = samples, .prompt = {10}, .fields = R"({"start": 4})"}});
    episodes.receive(Hosting{0});
    while (const auto episode = episodes.start_next()) toolbox.play(*episode);
  }

  void answer(const Generate& call, Tokens tokens) {
    const std::string text = model.tokenizer.decode(tokens, false);
    tokens.push_back(end_token);
    const Trajectory completion{
        tokens, std::vector<float>(tokens.size()), std::vector<std::int64_t>(tokens.size()), {}, text, Stop::end_token};
    episodes.receive(Generated{call.call, completion});
  }

  void wait_until(const std::function<bool()>& condition) {
    while (!condition()) {
      REQUIRE(woken.try_acquire_for(std::chrono::seconds(60)));
      REQUIRE(toolbox.take().failure.empty());
    }
  }

  Generate next_call() {
    wait_until([&] { return !calls.empty(); });
    const Generate call = calls.front();
    calls.pop_front();
    return call;
  }

  /// Answers the next call, and returns what the model is shown after that, which is nothing if the episode ends.
  Tokens say(const Tokens& tokens) {
    const Generate call = next_call();
    answer(call, tokens);
    wait_until([&] { return !calls.empty() || is_over; });
    if (is_over) return {};
    const auto shown = std::span(calls.front().prompt).subspan(call.prompt.size() + tokens.size() + 1);
    return {shown.begin(), shown.end()};
  }

  Trajectory result() {
    wait_until([&] { return is_over; });
    is_over = false;
    episodes.receive(Hosting{0, /*has_ended=*/true});
    return episodes.take_finished().at(0).samples.at(0);
  }

  test::TempDir dir;
  RunConfig config;
  std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Tools tools = make_tools(
      config,
      {{test::count_schema, {}, [own = gate](std::string_view row) { return std::make_unique<Counter>(own, row); }}});
  Model model = open_model(test::save_caller(dir / "model"), false);
  Dialogue dialogue{model, "auto", std::chrono::year{2026} / 1 / 1};
  std::counting_semaphore<> woken{0};
  std::deque<Generate> calls;
  bool is_over = false;
  Episodes episodes{100, 0, [this](std::int64_t /*rank*/, const auto& order) {
                      if (const auto* call = std::get_if<Generate>(&order)) calls.push_back(*call);
                      is_over = is_over || std::holds_alternative<Cancel>(order);
                    }};
  Toolbox toolbox{{tools, dialogue, config, 100}, episodes, [this] { woken.release(); }};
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
    const Json outputs = Json::array({{{"role", "tool"}, {"name", "count"}, {"content", output}}});
    return dialogue.continuation(made_up_chat(outputs, tools.schemas), 1, said.back());
  };
  CHECK(reply({call_token, end_token}, "12") == Tokens{1, 2, end_token, 10});
  CHECK(reply({call_token}, "12") == Tokens{end_token, 1, 2, end_token, 10});
  // This vocabulary has no letters to spell it with.
  CHECK(reply({call_token, end_token}, "1<end>2<end>") == Tokens{1, 2, end_token, 10});

  write_file(dir / "model/chat_template.jinja", "{{ messages[0].content }}<end>");
  CHECK_THAT(
      test::refusal([&] {
        Dialogue(open_model(dir / "model", false), "auto", std::chrono::year{2026} / 1 / 1).require_answers(true);
      }),
      ContainsSubstring("does not show a call"));
}

TEST_CASE_METHOD(Fixture, "a stop string is no part of a message, even where the content was trimmed") {
  for (const char* stop : {"\nSeen:", "Seen: ", " Seen:\n"}) {
    const Trajectory completion{.text = R"(<tool_call>{"name": "count"}</tool_call>)", .stop_text = stop};
    const Json message = dialogue.message_of(completion, tools.schemas);
    CHECK(message["content"].get<std::string>().empty());
    CHECK(message["tool_calls"].size() == 1);
  }
}

TEST_CASE_METHOD(Fixture, "a key of a call's arguments never holds a special token") {
  Json arguments{{"<end>", 1}};
  make_plain(model.tokenizer, arguments);
  CHECK(std::ranges::count(encode_marked(model.tokenizer, to_text(arguments)), end_token) == 0);
}

TEST_CASE_METHOD(Fixture, "an episode has one instance, which gets the row and gives a reward") {
  config.tools.max_calls = 2;
  config.tools.reward_weight = 0.5;
  begin();
  CHECK(say({call_token}) == Tokens{5, end_token, 10});
  CHECK(say({3, call_token, call_token, call_token}) == Tokens{6, end_token, 7, end_token, 10});
  CHECK(say({7}).empty());
  const Trajectory last = result();
  CHECK(last.stop == Stop::end_token);
  CHECK(last.reward == 3.5);
  CHECK(last.turns.size() == 3);
  const Json messages = parse_json(last.messages, "");
  CHECK(messages.size() == 6);
  CHECK(messages.back().at("content") == "7");
  CHECK_FALSE(toolbox.is_busy());
  CHECK(gate->alive == 0);
}

TEST_CASE_METHOD(Fixture, "an episode ends at its last turn, or where an output leaves no room") {
  config.tools.max_turns = 1;
  config.rollout.max_new_tokens = 6;
  begin();
  CHECK_FALSE(say({call_token}).empty());
  CHECK(calls.front().sampling.max_tokens == 1);
  say({call_token});
  CHECK(result().stop == Stop::max_turns);
  config.rollout.max_new_tokens = 5;
  begin();
  say({call_token});
  const Trajectory cut = result();
  CHECK(cut.stop == Stop::length);
  CHECK(cut.tokens == Tokens{call_token, end_token});
}

TEST_CASE_METHOD(Fixture, "a slow call holds up no other episode, and after its deadline the instance is rebuilt") {
  begin(2);
  const Generate slow = next_call(), quick = next_call();
  answer(slow, {call_token});
  const Generate second = next_call();
  gate->armed_for = 6;
  config.tools.timeout_seconds = 2;
  answer(second, {call_token});
  config.tools.timeout_seconds = 60;
  answer(quick, {call_token});
  const Generate other = next_call();
  CHECK(other.episode == quick.episode);
  CHECK(say({call_token}).front() == 6);
  answer(next_call(), {});
  answer(other, {});
  CHECK_THAT(result().messages, ContainsSubstring("Error: the tool took too long"));
  gate->opening.set_value();
}

TEST_CASE_METHOD(Fixture, "an episode goes on with the same instance when its task goes to another sampler") {
  begin();
  say({call_token});
  const Generate lost = next_call();
  episodes.assign({{.id = 1}, 1});
  is_over = false;
  episodes.receive(Hosting{1});
  CHECK((calls.at(0).task == 1 && calls.at(0).prompt == lost.prompt && calls.at(0).seed == lost.seed));
  CHECK(say({call_token}).front() == 6);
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
