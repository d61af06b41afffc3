#include <cmath>
#include <set>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.hpp"
#include <troupe/engine/data/tasks.hpp>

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
