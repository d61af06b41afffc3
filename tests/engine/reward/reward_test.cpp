#include <cmath>
#include <set>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.hpp"
#include <troupe/engine/reward/streak.hpp>
#include <troupe/engine/sources/built_in_tasks.hpp>
#include <troupe/io/text/reasoning.hpp>

using namespace troupe;

namespace {

double score(const std::string& type, std::string_view text, std::string_view answer, const std::string& pattern = "") {
  RunConfig config;
  config.reward.type = type;
  config.reward.pattern = pattern;
  return make_reward(config).parts.at(0).function({text, answer});
}

}  // namespace

TEST_CASE("exact compares trimmed text, and regex searches anywhere") {
  CHECK(score("exact", " 007\n", "007") == 1);
  CHECK(score("exact", "7", "007") == 0);
  CHECK(score("regex", "it is\n<a>4</a>.", "", R"(<a>\d+</a>)") == 1);
  CHECK(score("regex", "it is 4", "", R"(<a>\d+</a>)") == 0);
  CHECK_THROWS_AS(score("regex", "", "", "(a"), InputError);
}

TEST_CASE("number knows the typographic minus, and takes a comma only between thousands") {
  CHECK(score("number", "it is \u22125", "-5") == 1);
  CHECK(score("number", "it is \u22125", "5") == 0);
  CHECK(score("number", "8\u22125", "5") == 1);
  CHECK(score("number", "1234,567", "1234567") == 0);
}

TEST_CASE("number compares the last numbers exactly, however they are spelled") {
  for (const auto& [text, answer] :
       std::vector<std::pair<const char*, const char*>>{{"3 + 4 is 7.", "007"},
                                                        {"$1,234.50", "1234.5"},
                                                        {"it is -3", "#### -3"},
                                                        {"pages 3-4", "4"},
                                                        {"1, 2,3", "3"},
                                                        {"about .5", "0.50"},
                                                        {"-0.0", "0"},
                                                        {"1000", "1e3"},
                                                        {"wait...5", "5"},
                                                        {"2 eggs", "2"},
                                                        {"98765432109876543210", "98,765,432,109,876,543,210"}}) {
    CAPTURE(text);
    CHECK(score("number", text, answer) == 1);
  }
  for (const auto& [text, answer] :
       std::vector<std::pair<const char*, const char*>>{{"7 or 8", "7"},
                                                        {"-3", "3"},
                                                        {"none", "0"},
                                                        {"70", "7"},
                                                        {"98765432109876543211", "98765432109876543210"}}) {
    CAPTURE(text);
    CHECK(score("number", text, answer) == 0);
  }
}

TEST_CASE("a task follows its seed, holds prompts out, and rewards only its answer") {
  const std::string name = GENERATE("pick_word", "largest_digit");
  const TaskData task = make_task(name, 1);
  CHECK(task.train[5].prompt == make_task(name, 1).train[5].prompt);
  CHECK(task.train[5].prompt != make_task(name, 2).train[5].prompt);
  std::set<std::string> prompts;
  for (const Row& row : task.train) prompts.insert(row.prompt.dump());
  double with_one_answer = 0;
  for (const Row& row : task.held_out) {
    CHECK_FALSE(prompts.contains(row.prompt.dump()));
    CHECK(task.reward.score({row.answer, row.answer}) == 1);
    CHECK(task.reward.score({row.prompt.dump(), row.answer}) == 0);
    with_one_answer += task.reward.score({task.train[0].answer, row.answer});
  }
  CHECK(with_one_answer < 40);
}

TEST_CASE("number takes a whole fraction, power or root, and never a part of one") {
  using Pairs = std::vector<std::pair<const char*, const char*>>;
  for (const auto& [text, answer] : Pairs{{"so 0.75.", "3/4"},
                                          {R"(it is $\frac{6}{8}$.)", "3/4"},
                                          {"1 1/2 cups", "1.5"},
                                          {R"(-\dfrac12)", "-0.5"},
                                          {"2^{3}", "2^3"},
                                          {R"(2 \times 10^3)", "2000"},
                                          {"48 cm^2", "48"},
                                          {R"(\boxed{\$70,\!000})", R"(70{,}000)"},
                                          {R"(\frac{ 3 }{ 4 })", "0.75"},
                                          {"-$5", "-5"},
                                          {"8 / 2 = 4", "4"},
                                          {"**Total:** **12**", "12"},
                                          {R"(\boxed{2\sqrt{3}})", R"(2\sqrt3)"}}) {
    CAPTURE(text, answer);
    CHECK(score("number", text, answer) == 1);
  }
  for (const char* answer : {"3/4",
                             R"(\frac{3}{4})",
                             "2^4",
                             "2**4",
                             R"(\sqrt{4})",
                             R"(\frac{\pi}{4})",
                             R"(\pi/4)",
                             R"(4\pi)",
                             "3:4",
                             "1/2/4",
                             "2^(4)",
                             "2 ^ 4",
                             "2 ** 4",
                             "(1/2)^4",
                             "(1+2)/4",
                             "3÷4",
                             "4³",
                             "4^n",
                             R"(\sqrt[3]{4})",
                             R"(\frac{\sqrt{3}}{4})",
                             R"(\frac{1}{\sqrt{4}})"}) {
    CAPTURE(answer);
    CHECK(score("number", "4", answer) == 0);
    CHECK(score("number", answer, "4") == 0);
    CHECK(score("number", answer, answer) == 1);
  }
}

TEST_CASE("no built-in reward that compares answers looks into reasoning") {
  for (const char* type : {"math", "number", "exact"}) {
    RunConfig config;
    config.reward.type = type;
    const RewardPart part = make_reward(config).parts.at(0);
    const std::string right = type == std::string("math") ? "#### 7" : "7";
    const auto score_of = [&](const Trajectory& sample) { return part.function({part.text_of(sample), "7"}); };
    CAPTURE(type);
    CHECK(score_of({.text = "<think>8</think>" + right}) == 1);
    CHECK(score_of({.text = "8</think>" + right, .starts_in_reasoning = true}) == 1);
    CHECK(score_of({.text = right + "\n<reasoning>8</reasoning>"}) == 1);
    CHECK(score_of({.text = "<think>8</think>" + right, .stop_text = "</out>"}) == 1);
    CHECK(score_of({.text = right, .tagged_text = "<answer>" + right + "</answer>"}) == 1);
    CHECK(score_of({.text = right, .tagged_text = "<|begin_of_thought|>" + right}) == 0);
    CHECK(score_of({.text = "<think>" + right}) == 0);
    CHECK(score_of({.text = "<reasoning>" + right + "</reasoning> I give up"}) == 0);
    CHECK(score_of({.text = right, .starts_in_reasoning = true}) == 0);
    CHECK(score_of({.text = right, .tagged_text = "<think>" + right + "</think>"}) == 0);
  }
}

TEST_CASE("a prompt that only mentions a tag opens no reasoning") {
  for (const char* prompt :
       {"Q: 9*2? A: <think>\n", "Q <think>So", "assistant\n<think>\nFirst,", "Assistant: <think> Let me see"}) {
    CHECK(ends_in_reasoning(prompt));
  }
  for (const char* prompt :
       {"Reason in <think> tags. Q: 9*2? A:", "Use <think> and </think>.", "<think>\n\n</think>\n"}) {
    CHECK_FALSE(ends_in_reasoning(prompt));
  }
}

TEST_CASE("failures count as a streak only if nothing that started later has succeeded") {
  FailureStreak streak;
  streak.succeeded(1000);
  for (std::int64_t late = 0; late < 500; ++late) streak.failed(late, "late");
  CHECK(streak.length() == 0);
  for (const char* cause : {"first", "second"}) streak.failed(1001, cause);
  CHECK(streak.length() == 2);
  CHECK(streak.first_cause() == "first");
}
