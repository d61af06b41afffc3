#include <algorithm>
#include <numeric>

#include <ATen/ops/equal.h>
#include <ATen/ops/rand.h>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include "support/refusals.hpp"
#include <troupe/actors/tensor_link.hpp>
#include <troupe/actors/topology.hpp>
#include <troupe/engine/checkpoint/logs.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

double by_length(const Completion& completion) { return static_cast<double>(completion.text.size()); }

/// Returns the norm of each step of an on-policy run.
std::vector<double> gradient_norms(const std::function<void(RunConfig&)>& set,
                                   const std::function<void(Topology&)>& compose) {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.sync.max_staleness = 0;
  config.trainer.optimizer = "sgd";
  config.trainer.steps = 3;
  set(config);
  std::vector<double> norms;
  Topology job(config);
  compose(job.reward(by_length).listen([&](const RunEvent& event, const Control&) {
    if (event.name == "step") norms.push_back(number_in(parse_json(event.json, ""), "grad_norm"));
  }));
  job.run();
  return norms;
}

TensorReceiver::Version pulled(TensorReceiver& receiver) {
  return receiver.pull(60).value_or(TensorReceiver::Version{-1});
}

}  // namespace

TEST_CASE("a program's own advantage and loss give the gradient of the built-in ones that they spell out") {
  const auto centred = [](std::span<const double> rewards) {
    const double mean = std::reduce(rewards.begin(), rewards.end()) / static_cast<double>(rewards.size());
    std::vector<double> advantages(rewards.size());
    std::ranges::transform(rewards, advantages.begin(), [&](double reward) { return reward - mean; });
    return advantages;
  };
  const auto with_bonus = [](const TrainedTokens& tokens) {
    return tokens.logprobs.sub(tokens.sampled_logprobs).exp().mul(tokens.advantages).add(tokens.entropies.mul(5)).neg();
  };
  const auto built_in = gradient_norms(
      [](RunConfig& config) {
        config.algorithm.advantage = "group_mean";
        config.algorithm.entropy_coef = 5;
      },
      [](Topology&) {});
  const auto own =
      gradient_norms([](RunConfig&) {}, [&](Topology& job) { job.trainers(2).advantage(centred).loss(with_bonus); });
  REQUIRE(own.size() == 3);
  for (std::size_t i = 0; i < own.size(); ++i) CHECK(std::abs(own[i] / built_in.at(i) - 1) < 1e-4);
}

TEST_CASE("an own part that fails stops the run with its reason") {
  const test::TempDir dir;
  Topology job(test::tiny_run(dir.path()));
  job.reward(by_length);
  SECTION("too few advantages") {
    job.advantage([](std::span<const double>) { return std::vector{1.0}; });
    CHECK_THROWS_WITH(job.run(), ContainsSubstring("a finite number for each"));
  }
  SECTION("one loss for all tokens") {
    job.loss([](const TrainedTokens& tokens) { return tokens.logprobs.sum(); });
    CHECK_THROWS_WITH(job.run(), ContainsSubstring("a loss for each token"));
  }
  SECTION("a loss whose ratio would count twice") {
    RunConfig config = test::tiny_run(dir.path());
    config.algorithm.decoupled = true;
    const auto loss = [](const TrainedTokens& tokens) { return tokens.logprobs; };
    CHECK_THAT(test::refusal([&] { Topology(config).loss(loss).run(); }), ContainsSubstring("count it twice"));
  }
  SECTION("a listener that throws") {
    job.listen([name = GENERATE("step", "end")](const RunEvent& event, const Control&) {
      if (event.name == name) throw std::runtime_error("the pager is down");
    });
    CHECK_THROWS_WITH(job.run(), ContainsSubstring("the pager is down"));
  }
}

TEST_CASE("a listener adds a rollout worker, and stops the run once that has new weights") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.trainer.steps = 100000;
  Control kept;
  const auto listener = [&](const RunEvent& event, const Control& control) {
    kept = control;
    if (event.name == "step" && event.step == 2) control.add_rollout_worker();
    const Json line = parse_json(event.json, "");
    if (event.name == "swapped" && line["rank"] == 1 && line["version"] > 8) control.stop();
  };
  const RunResult result = Topology(config).listen(listener).run();
  CHECK(result.final_model.empty());
  CHECK(result.step > 8);
  kept.add_rollout_worker();

  config.trainer.steps = result.step + 1;
  CHECK(Topology(config).run().step == result.step + 1);
}

TEST_CASE("any tensors reach each receiver whole, in their newest version") {
  const test::TempDir dir;
  std::optional<TensorSender> sender(std::in_place, dir.path(), TensorSender::Options{.bucket_mib = 0.01});
  TensorReceiver early(dir.path());
  CHECK_FALSE(early.pull(0.05));
  for (const std::int64_t version : {0, 1, 5}) {
    const at::Tensor values = at::rand({97, 101 + version});
    const NamedTensors sent{{"transposed", values.t()},
                            {"mask", values.gt(0.5)},
                            {"half", values.to(at::kBFloat16)},
                            {"scalar", values.sum()},
                            {"none", values.slice(0, 0, 0)}};
    sender->publish(version, sent);
    CHECK_FALSE(sender->wait_for(1, 0));
    TensorReceiver late(dir.path());
    for (TensorReceiver* receiver : {&early, &late}) {
      const auto [number, tensors] = pulled(*receiver);
      REQUIRE(number == version);
      REQUIRE(tensors.size() == sent.size());
      for (const auto& [name, tensor] : sent)
        CHECK((tensors.at(name).dtype() == tensor.dtype() && at::equal(tensors.at(name), tensor)));
    }
    CHECK(sender->wait_for(2, 60));
  }
  CHECK_THAT(test::refusal([&] { sender->publish(5, {{"a", at::rand({1})}}); }), ContainsSubstring("above 5"));
  CHECK_THAT(test::refusal([&] { sender->publish(6, {{"a", at::Tensor()}}); }), ContainsSubstring("undefined"));
  sender.reset();
  CHECK_THROWS_WITH(early.pull(60), ContainsSubstring("the sender has ended"));
  CHECK_THROWS_WITH(TensorReceiver(dir.path(), 0), ContainsSubstring("found no sender"));
}
