#include <cmath>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/stages/stage_work.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Returns a group of one sample, whose second token is masked.
Group given_group() {
  Group group{{.row = 7}, {test::sample_of({1, 2, 3})}};
  group.samples[0].loss_mask[1] = 0;
  return group;
}

}  // namespace

TEST_CASE("a stage may set rewards and columns, mask tokens, and drop a group that is not held out") {
  const auto stage = [](Group& group) {
    group.task.row = 0;
    group.dropped = "too easy";
    group.samples[0].reward = 2;
    group.samples[0].loss_mask[0] = 0;
    group.samples[0].token_advantages = {1, 2, 3};
  };
  Group given = given_group();
  const Group left = run_stage(stage, given);
  CHECK(left.task.row == 7);
  CHECK(left.dropped == "too easy");
  CHECK(left.samples[0].reward == 2);
  CHECK(left.samples[0].loss_mask == std::vector<std::uint8_t>{0, 0, 1});
  CHECK(left.samples[0].token_advantages == std::vector<float>{1, 2, 3});
  given.task.held_out = true;
  CHECK(run_stage(stage, given).dropped.empty());
}

TEST_CASE("a stage that changes what was sampled, or adds a column that does not fit, is named with its row") {
  const std::vector<std::pair<std::function<void(Trajectory&)>, std::string>> cases{
      {[](Trajectory& sample) { sample.tokens[0] = 5; }, "tokens"},
      {[](Trajectory& sample) { sample.logprobs[2] = 0; }, "log-probs"},
      {[](Trajectory& sample) { sample.versions[0] = 1; }, "versions"},
      {[](Trajectory& sample) { sample.loss_mask[1] = 1; }, "unmasked"},
      {[](Trajectory& sample) { sample.loss_mask.pop_back(); }, "length of a mask"},
      {[](Trajectory& sample) { sample.turns.emplace_back(); }, "turns"},
      {[](Trajectory& sample) { sample.token_advantages = {1}; }, "finite number for each token"},
      {[](Trajectory& sample) { sample.teacher_logprobs.assign(3, NAN); }, "finite number for each token"},
      {[](Trajectory& sample) { sample.teacher_weight = INFINITY; }, "teacher_weight"},
      {[](Trajectory& sample) { sample.advantage = 1; }, "worked out later"}};
  for (const auto& one : cases) {
    CHECK_THROWS_WITH(run_stage([&](Group& group) { one.first(group.samples[0]); }, given_group()),
                      ContainsSubstring("in row 7") && ContainsSubstring(one.second));
  }
  CHECK_THROWS_WITH(run_stage([](Group& group) { group.samples.clear(); }, given_group()),
                    ContainsSubstring("removed a sample"));
}
