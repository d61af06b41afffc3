#include <cmath>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_vector.hpp>

#include "support/models.hpp"
#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/train/kl_penalties.hpp>

using namespace troupe;

namespace {

using Values = std::vector<double>;

auto near(const Values& values) { return Catch::Matchers::Approx(values).margin(1e-5); }

struct Fixture {
  /// Its samples have 2 tokens each, unless `lengths` says otherwise.
  void add(const Values& rewards, const std::vector<std::size_t>& lengths = {}) {
    Group& group = groups.emplace_back(Group{{.row = std::ssize(groups), .prompt = {1}}});
    for (std::size_t i = 0; i < rewards.size(); ++i) {
      group.samples.push_back(test::sample_of(std::vector<std::int32_t>(lengths.empty() ? 2 : lengths[i])));
      group.samples.back().reward = rewards[i];
    }
  }

  Values advantages() {
    const Algorithm algorithm(config);
    std::vector<Group*> all;
    for (Group& group : groups) apply_rules(algorithm, *all.emplace_back(&group));
    set_advantages(algorithm, all);
    Values values;
    for (const Group& group : groups) {
      for (const Trajectory& sample : group.samples) values.push_back(sample.advantage);
    }
    return values;
  }

  RunConfig config;
  std::vector<Group> groups;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "each preset's advantages are those of its paper's formula") {
  add({1, 0, 0, 0}, {1, 1, 2, 2});
  add({0.5, 1}, {3, 1});
  CHECK_THAT(advantages(), near({1.5, -0.5, -0.5, -0.5, -0.707105, 0.707105}));
  config.algorithm.name = "dr_grpo";
  CHECK_THAT(advantages(), near({0.75, -0.25, -0.25, -0.25, -0.25, 0.25}));
  config.algorithm.name = "rloo";
  CHECK_THAT(advantages(), near({1, -1.0 / 3, -1.0 / 3, -1.0 / 3, -0.5, 0.5}));
  // Over the ten tokens the mean is 0.35, and the squared distances from it come to 1.525.
  config.algorithm.name = "reinforce++";
  const double spread = std::sqrt(1.525 / 9), low = -0.35 / spread, high = 0.65 / spread;
  CHECK_THAT(advantages(), near({high, low, low, low, 0.15 / spread, high}));
  // After the groups' means, they are -0.1 and 1.025.
  config.algorithm.advantage = "group_mean_batch_std";
  const double scale = 1 / std::sqrt(1.025 / 9), below = -0.15 * scale;
  CHECK_THAT(advantages(), near({0.85 * scale, below, below, below, below, 0.35 * scale}));
}

TEST_CASE_METHOD(Fixture, "equal rewards, and a group of one, have advantages of exactly 0") {
  config.algorithm.advantage =
      GENERATE("group_std", "group_mean", "leave_one_out", "batch_std", "group_mean_batch_std");
  add(Values(8, 0.35));
  add({0.35});
  add({NAN, 0.35});
  CHECK(advantages() == Values(11, 0));
  CHECK(std::ranges::all_of(groups, has_equal_rewards));
}

TEST_CASE_METHOD(Fixture, "a reward that is no number leaves its sample out of the group") {
  config.algorithm.name = "dr_grpo";
  add({1, 0, GENERATE(NAN, INFINITY), 1});
  CHECK_THAT(advantages(), near({1.0 / 3, -2.0 / 3, 0, 1.0 / 3}));
  CHECK(groups[0].samples[2].loss_mask == std::vector<std::uint8_t>{0, 0});
}

TEST_CASE_METHOD(Fixture, "DAPO's penalty rises over the last fifth of the length, and a cut sample can be masked") {
  config.algorithm.name = "dapo";
  config.algorithm.advantage = "group_mean";
  config.algorithm.mask_cut_off = true;
  config.rollout.max_new_tokens = 20;
  add({1, 1, 1, 1}, {3, 16, 17, 20});
  groups[0].samples[3].stop = Stop::length;
  CHECK_THAT(advantages(), near({0.3125, 0.3125, 0.0625, -0.6875}));
  CHECK(return_of({}, groups[0].samples[2]).tokens == 17);
  CHECK(return_of({}, groups[0].samples[3]).tokens == 0);
  CHECK(has_equal_rewards(groups[0]));
}

TEST_CASE_METHOD(Fixture, "a KL penalty comes off the reward before the baseline, and off each token's return") {
  config.algorithm.kl_coef = 0.5;
  add({1, 0}, {2, 1});
  const auto penalized = [&](const char* name) {
    config.algorithm.name = name;
    const Algorithm algorithm(config);
    KlPenalties penalties(algorithm, groups);
    std::deque<MicroBatch> batches = pack(groups, 100);
    penalties.add(batches[0], std::vector{0.4F, 0.2F, -0.2F});
    penalties.apply(batches, nullptr, Mesh(config.trainer, 0));
    return Values(batches[0].advantages.begin(), batches[0].advantages.end());
  };
  CHECK_THAT(penalized("rloo"), near({0.6, 0.6, -0.6}));
  // The returns are 0.7, 0.9 and 0.1.
  const double mean = 1.7 / 3, spread = std::sqrt((1.31 - 1.7 * mean) / 2);
  CHECK_THAT(penalized("reinforce++"), near({(0.7 - mean) / spread, (0.9 - mean) / spread, (0.1 - mean) / spread}));
}

TEST_CASE_METHOD(Fixture, "pass@k is the share of the subsets of k samples that hold a right one") {
  std::mt19937 random(GENERATE(0, 1, 2, 3));
  constexpr unsigned samples = 6;
  std::array<double, samples + 1> hits{}, subsets{};
  for (int prompt = 0; prompt < 5; ++prompt) {
    const auto right = static_cast<unsigned>(random() & random()) % (1U << samples);
    Values rewards;
    for (unsigned i = 0; i < samples; ++i) rewards.push_back((right >> i & 1U) != 0 ? 1 : i == 0 ? NAN : 0.9);
    add(rewards);
    for (unsigned subset = 1; subset < 1U << samples; ++subset) {
      ++subsets[std::popcount(subset)];
      hits[std::popcount(subset)] += (subset & right) != 0 ? 1 : 0;
    }
  }
  for (unsigned k = 1; k <= samples; ++k)
    CHECK(std::abs(HeldOutScore(groups, {.pass_reward = 1}).pass_at(k) - hits[k] / subsets[k]) < 1e-12);
}

TEST_CASE_METHOD(Fixture, "an episode's own opening does not make it overlong") {
  config.rollout.max_new_tokens = 8;
  config.algorithm.overlong_tokens = 4;
  add({0, 0}, {20, 20});
  groups[0].samples[0].turns = {{18, 20}};
  groups[0].samples[1].turns = {{14, 20}};
  advantages();
  CHECK(groups[0].samples[0].penalty == 0);
  CHECK(groups[0].samples[1].penalty == 0.5);
}
