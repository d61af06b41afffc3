#include <algorithm>
#include <set>

#include "support/models.hpp"
#include <troupe/engine/schedule/batch_balancer.hpp>

using namespace troupe;

namespace {

Group group_of(std::int64_t row, std::size_t prompt, const std::vector<std::size_t>& lengths, double advantage = 1) {
  Group group{{.row = row, .prompt = std::vector<std::int32_t>(prompt)}};
  for (const std::size_t length : lengths) {
    group.samples.push_back(test::sample_of(std::vector<std::int32_t>(length), advantage));
    group.samples.back().text = fmt::format("{}.{}", row, group.samples.size());
  }
  return group;
}

BatchBalancer dealer_for(std::size_t ranks, const char* shard = "none", double kl_coef = 0) {
  RunConfig config;
  config.trainer.ranks = static_cast<std::int64_t>(ranks);
  config.trainer.shard = shard;
  config.trainer.micro_batch_tokens = 100;
  config.algorithm.kl_coef = kl_coef;
  return BatchBalancer(config);
}

using Counts = std::vector<std::int64_t>;

Counts tokens_of(const std::vector<Batch>& shares) {
  Counts tokens;
  for (const Batch& share : shares) {
    tokens.push_back(0);
    for (const auto& [task, samples, dropped] : share.groups) {
      tokens.back() += std::ssize(task.prompt);
      for (const Trajectory& sample : samples) tokens.back() += std::ssize(sample.tokens);
    }
  }
  return tokens;
}

}  // namespace

TEST_CASE("ranks are balanced by tokens, not by groups, and without the groups that need no work") {
  const auto shares =
      dealer_for(2).divide({1,
                            {group_of(0, 10, {10, 10}), group_of(1, 10, {40, 40}), group_of(2, 10, {10, 10}),
                             group_of(3, 10, {500, 500}, 0), group_of(4, 10, {10, 10})},
                            true});
  CHECK(tokens_of(shares) == Counts{90, 90});
  for (const Batch& share : shares) CHECK(share.trainable_tokens == 1140);
}

TEST_CASE("a group is split only where that ends the step sooner") {
  CHECK(tokens_of(dealer_for(2).divide({1, {group_of(0, 10, {50, 50, 50, 50})}, true})) == Counts{110, 110});
  const Group long_prompt = group_of(0, 500, {5, 5, 5, 5});
  CHECK(tokens_of(dealer_for(2).divide({1, {long_prompt, long_prompt, long_prompt}, true})) == Counts{1030, 1030});
  CHECK(tokens_of(dealer_for(2).divide({1, {long_prompt, group_of(1, 400, {5, 5})}, true})) == Counts{520, 410});
  CHECK(tokens_of(dealer_for(3).divide({1, {group_of(0, 10, {50, 50, 50, 50, 50, 50})}, true})) ==
        Counts{110, 110, 110});
  // More may come for the other rank.
  CHECK(tokens_of(dealer_for(2).divide({1, {group_of(0, 10, {50, 50, 50, 50})}, false})) == Counts{210, 0});
}

TEST_CASE("however groups arrive, each sample is dealt once and no rank is a group ahead") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const std::size_t ranks = 1 + random() % 5;
    const bool lockstep = seed % 2 == 1;
    BatchBalancer balancer = dealer_for(ranks, lockstep ? "full" : "none");
    for (std::int64_t step = 1; step <= 2; ++step) {
      std::vector<Batch> all(ranks);
      std::int64_t rows = 0, largest = 0;
      for (bool last = false; !last;) {
        Batch batch{step, {}, last = random() % 3 == 0};
        for (auto count = 1 + random() % 4; count > 0; --count) {
          batch.groups.push_back(group_of(rows++, 1 + random() % 50, {1 + random() % 99, 1 + random() % 9, 5}));
          largest = std::max(largest, tokens_of({{step, {batch.groups.back()}}}).front());
        }
        const auto shares = balancer.divide(batch);
        for (std::size_t i = 0; i < shares.size(); ++i)
          std::ranges::copy(shares[i].groups, std::back_inserter(all[i].groups));
      }
      std::multiset<std::string> samples;
      for (const Batch& share : all) {
        for (const Group& group : share.groups) {
          for (const Trajectory& sample : group.samples) samples.insert(sample.text);
        }
      }
      REQUIRE(std::ssize(samples) == 3 * rows);
      REQUIRE(std::ranges::adjacent_find(samples) == samples.end());
      const auto [least, most] = std::ranges::minmax(tokens_of(all));
      REQUIRE((lockstep || most - least <= largest));
    }
  }
}

TEST_CASE("sharded replicas get groups once each can fill a micro-batch, and the same number of passes") {
  BatchBalancer balancer = dealer_for(2, "optimizer");
  const Group group = group_of(0, 10, {20, 20});
  CHECK(balancer.divide({1, {group, group, group}}).empty());
  auto shares = balancer.divide({1, {group, group}});
  CHECK(tokens_of(shares) == Counts{100, 100});
  CHECK(shares[0].passes == 1);
  shares = balancer.divide({1, {group_of(1, 150, {150})}, true});
  CHECK(tokens_of(shares) == Counts{300, 50});
  CHECK((shares[1].passes == 1 && shares[1].trainable_tokens == 350));
}

TEST_CASE("a KL term needs the groups without an advantage too") {
  CHECK(tokens_of(dealer_for(1, "none", 0.1).divide({1, {group_of(0, 10, {5, 5}, 0)}, true})) == Counts{20});
}
