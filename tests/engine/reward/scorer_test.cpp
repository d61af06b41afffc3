#include <cmath>
#include <future>
#include <map>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/reward/protocol.hpp>
#include <troupe/engine/reward/scorer.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/error.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

RunConfig with_reward(const test::TempDir& dir, const std::string& section) {
  write_file(dir / "run.json", R"({"reward": )" + section + "}");
  return read_run_file(dir / "run.json");
}

Group group_of(const std::string& source, const std::string& answer, const std::vector<std::string>& texts) {
  Group group{{.answer = answer, .source = source}};
  for (const std::string& text : texts) group.samples.push_back({.text = text});
  return group;
}

}  // namespace

TEST_CASE("reward parts are weighted, summed, routed and named") {
  const test::TempDir dir;
  const RunConfig config = with_reward(dir, R"({"wrong": -1, "parts": [
    {"type": "math", "weight": 2, "no_answer": -3, "data_source": ["gsm8k", "aime*"]},
    {"type": "exact", "data_source": "words", "right": 5},
    {"type": "regex", "pattern": "!", "weight": 0.5, "wrong": 0},
    {"type": "regex", "pattern": "zzz", "wrong": 0}]})");
  const Reward reward = make_reward(config);
  CHECK_FALSE(reward.needs_fields);
  CHECK(reward.answer == Reward::Answer::optional);
  const auto samples = [&](const Group& group) { return score_now(reward, config, {}, {group}).scored.at(0).samples; };

  const auto sums = samples(group_of("aime24", "7", {"! \\boxed{7}", "#### 8", "7"}));
  CHECK(std::vector{sums[0].reward, sums[1].reward, sums[2].reward} == std::vector{2.5, -2.0, -6.0});
  std::map<std::string, double> details;
  for (const auto& [name, value] : sums[0].details) details[name] = value;
  CHECK(details == std::map<std::string, double>{{"math", 1}, {"regex", 1}, {"regex_2", 0}});
  CHECK(samples(group_of("words", "7", {"7"}))[0].reward == 5);
  CHECK(samples(group_of("gsm8k_hard", "7", {"#### 7!"}))[0].reward == 0.5);
  CHECK_THAT(reward.objection("gsm8k", " "), ContainsSubstring("\"math\" needs an answer"));
}

TEST_CASE("reward: a row that no part is for is named") {
  const test::TempDir dir;
  const RunConfig config = with_reward(dir, R"({"type": "exact", "data_source": "a"})");
  CHECK_THAT(score_now(make_reward(config), config, {}, {group_of("b", "", {""})}).failure,
             ContainsSubstring("row 0") && ContainsSubstring("data source \"b\""));
}

TEST_CASE("reward settings that do not fit are refused with their place") {
  using Case = std::pair<std::string, std::string>;
  const auto [section, mend] =
      GENERATE(Case{R"({"parts": []})", "from 1 to 64"}, Case{R"({"parts": [3]})", "parts[0] must be an object"},
               Case{R"({"parts": [{"type": "exact"}, {}]})", "reward.parts[1].type is missing"},
               Case{R"({"parts": [{"type": "exact", "wieght": 1}]})", "unknown key \"wieght\""},
               Case{R"({"parts": [{"type": "exact", "parts": []}]})", "unknown key \"parts\""},
               Case{R"({"parts": [{"type": "exact", "weight": "2"}]})", "parts[0].weight is \"2\""},
               Case{R"({"type": "math", "path": "r.py"})", "only the python or model reward uses reward.path"},
               Case{R"({"path": "r.py"})", "set reward.type to \"python\""},
               Case{R"({"type": "python", "path": "r.py", "module": "r"})", "not both"},
               Case{R"({"type": "python", "path": "absent.py"})", "there is no file"},
               Case{R"({"type": "program", "command": "sh score.sh"})", "Arguments go in a list"},
               Case{R"({"type": "http", "url": "127.0.0.1/score"})", "Start it with http://"},
               Case{R"({"type": "http", "url": "http://127.0.0.1", "token_variable": "NOT_SET"})", "Export it"});
  const test::TempDir dir;
  CHECK_THAT(test::refusal([&] { make_reward(with_reward(dir, section)); }), ContainsSubstring(mend));
}

TEST_CASE("reward: with two threads, a C++ function that is stuck on one group scores the others") {
  RunConfig config;
  config.reward.workers = 2;
  std::promise<void> last_called;
  const Reward reward{[&, called = last_called.get_future().share()](const Completion& completion) {
    if (completion.source == "last") last_called.set_value();
    return completion.source != "first" || called.wait_for(std::chrono::minutes(1)) == std::future_status::ready;
  }};
  const auto news =
      score_now(reward, config, {}, {group_of("first", "", {""}), group_of("", "", {""}), group_of("last", "", {""})});
  REQUIRE(news.scored.size() == 3);
  CHECK(news.scored[0].task.source.empty());
  for (const Group& group : news.scored) CHECK(group.samples[0].reward == 1);
}

TEST_CASE("reward requests are valid JSON and keep the row's spelling") {
  Group group = group_of("s", "007", {"cut \xF0\x9F\x98"});
  group.task.fields = R"({"big": 98765432109876543210, "one": 1.0})";
  const std::string text = request_text({}, group, 0, [](auto, bool) { return "a \"prompt\"\n"; });
  CHECK_THAT(text, ContainsSubstring(group.task.fields));
  CHECK(parse_json(text, "the task").at("completion") == "cut \uFFFD");

  const auto read = [](std::string_view answer) { return score_from(parse_answer(answer).value_or("not JSON")); };
  CHECK(read("true").value == 1);
  CHECK(std::isnan(read(R"({"score": -Infinity})").value));
  const Score score = read(R"({"score": 0.5, "acc": false, "pred": "NaN", "gap": NaN})");
  CHECK((score.value == 0.5 && score.details.size() == 1 && score.details[0].name == "acc"));
  for (const char* wrong : {R"("1")", R"({"reward": 1})", "[1]"}) CHECK_THROWS_AS(read(wrong), InputError);
}
