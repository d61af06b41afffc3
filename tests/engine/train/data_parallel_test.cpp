#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/trainers.hpp"

using namespace troupe;
using test::small_spec;
using Fixture = test::TeamFixture;

namespace {

/// A group of one that notes what it is given.
struct Recorder : Collectives {
  std::int64_t rank() const override { return 0; }
  std::int64_t size() const override { return 1; }
  Ticket start_sum(std::span<float> values, std::shared_ptr<void> /*owner*/) override {
    buckets.push_back(values);
    as_given.insert(as_given.end(), values.begin(), values.end());
    return buckets.size();
  }
  Ticket start_scattered_sum(std::span<float> /*parts*/, std::shared_ptr<void> /*owner*/) override {
    throw Error("unsharded");
  }
  Ticket start_gather(std::span<std::byte> /*parts*/, std::shared_ptr<void> /*owner*/) override {
    throw Error("unsharded");
  }
  Ticket start_exchange(Exchange /*exchange*/, std::shared_ptr<void> /*owner*/) override { throw Error("undivided"); }
  void wait(Ticket ticket) override {
    at_the_end.clear();
    for (const auto bucket : std::span(buckets).first(ticket))
      at_the_end.insert(at_the_end.end(), bucket.begin(), bucket.end());
  }
  std::vector<std::string> gather(const std::string& own) override { return {own}; }

  std::vector<std::span<float>> buckets;
  std::vector<float> as_given, at_the_end;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "100 SGD steps on 2 and 3 ranks each match one rank's step from the same weights") {
  config.trainer.ranks = GENERATE(2, 3);
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = GENERATE(25.0, 0.003);
  CAPTURE(config.trainer.ranks, config.trainer.gradient_as_bucket_view, config.trainer.gradient_bucket_mib);
  // A parameter that no pass uses.
  spec.weights.push_back({"unused", {5, 7}, static_cast<int>(spec.parameters.size())});
  spec.parameters.push_back({ParameterSpec::Kind::projection, {5, 7}});
  form();
  const auto unused = team->published()->tensors().back();
  check_steps(100);
  CHECK(team->published()->tensors().back().equal(unused));
}

TEST_CASE_METHOD(Fixture, "ranks agree with one rank on biases, an untied output layer and clipping") {
  const char* family = GENERATE("llama", "gpt2");
  spec = small_spec(family, GENERATE(true, false));
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = 0.001;
  config.trainer.max_grad_norm = 0.2;
  config.trainer.ranks = 2;
  form();
  check_steps(5);
}

TEST_CASE_METHOD(Fixture, "ranks with 5, 1 and 0 micro-batches give one rank's gradient") {
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.shard = GENERATE("none", "optimizer", "full");
  config.algorithm.kl_coef = GENERATE(0.0, 0.5);
  config.trainer.gradient_bucket_mib = 0.003;
  config.trainer.ranks = 3;
  form();
  // The second step has a gradient from the KL term too, which an idle pass must not add to.
  for (const std::int64_t step : {1, 2}) {
    const std::vector<Group> groups{record({30, 30, 30, 30, 30}), record({3, 4})};
    check_step(groups, [&] {
      return team->take(
          {{{step, {groups[0]}, true, 157, 7, 5}, {step, {groups[1]}, true, 157, 7, 5}, {step, {}, true, 157, 7, 5}}});
    });
    CHECK(report.micro_batches == 6);
  }
}

TEST_CASE_METHOD(Fixture,
                 "completions of 1, 3, 20 and 200 tokens give one gradient in any micro-batches on any ranks") {
  config.trainer.micro_batch_tokens = GENERATE(1000, 215, 1);
  config.trainer.ranks = GENERATE(2, 3);
  config.trainer.shard = GENERATE("none", "full");
  form();
  const std::vector<Group> groups{record({1, 3, 20, 200})};
  check_step(groups, [&] { return team->step({groups}); });
}

TEST_CASE_METHOD(Fixture, "every loss gives one gradient in any micro-batches on any ranks") {
  const unsigned seed = GENERATE(range(0U, 21U));
  random.seed(seed);
  const auto pick = [&](std::vector<const char*> choices) { return choices[random() % choices.size()]; };
  AlgorithmConfig& algorithm = config.algorithm;
  algorithm.name = std::array{"grpo", "dr_grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo"}[seed % 7];
  // RLOO sums a sample's tokens. At the usual rate its first step is several times the weights, and rounding decides
  // the second.
  if (algorithm.name == "rloo") config.trainer.learning_rate = 0.01;
  if (seed >= 7) {
    algorithm.kl_coef = 0.3;
    algorithm.kl_in = pick({"loss", "reward"});
    algorithm.entropy_coef = 0.1;
    algorithm.importance_weight = pick({"none", "token", "sequence"});
    algorithm.importance_mask = pick({"none", "token", "sequence", "sequence_mean"});
  }
  config.trainer.micro_batch_tokens = std::array{1000, 215, 1}[seed % 3];
  config.trainer.tensor_parallel = seed % 5 == 0 ? 2 : 1;
  config.trainer.ranks = config.trainer.tensor_parallel * (2 + seed % 2);
  config.trainer.shard = pick({"none", "full"});
  CAPTURE(seed, to_text(to_run_file(config)));
  form();
  for (int step = 0; step < 2; ++step) {
    std::vector<Group> groups{record({1, 3, 20, 200}), record({5, 7, 2})};
    groups[1].task.row = 1;
    std::ranges::fill(groups[1].samples[0].loss_mask, 0);
    for (Group& group : groups) {
      for (Trajectory& sample : group.samples) sample.reward = sample.advantage;
    }
    check_step(groups, [&] { return team->step({groups}); });
  }
}

TEST_CASE_METHOD(Fixture, "buckets start during the last backward pass, each once it is final") {
  spec = small_spec(GENERATE("llama", "gpt2"), /*tied=*/true);
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = 0.003;
  form();
  auto owned = std::make_unique<Recorder>();
  const Recorder& recorder = *owned;
  Trainer trainer(spec, config, {.last_step = 1}, {.replicas = std::move(owned)});
  trainer.weights().load(start.trained);
  trainer.add({1, {record({30, 30})}, true, 60});
  trainer.run_micro_batch();
  CHECK(recorder.buckets.empty());

  std::vector<std::size_t> started;
  test::finish(trainer, [&] { started.push_back(recorder.buckets.size()); });
  // Three layers forward, then back. The last of these calls is before layer 0's backward pass.
  REQUIRE(started.size() == 6);
  CHECK((started[2] == 0 && started[4] > 0 && started[5] > started[4] && recorder.buckets.size() > started[5]));
  CHECK((recorder.as_given == recorder.at_the_end));
}

TEST_CASE_METHOD(Fixture, "gradients lie in the buckets only if they are to be views") {
  const bool as_view = config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  Recorder recorder;
  const auto gradients = bucketed_gradients(spec, config.trainer, &recorder);
  gradients->finish_sum();
  const float *begin = recorder.buckets.front().data(), *end = begin + recorder.as_given.size();
  for (const at::Tensor& gradient : gradients->own()) {
    const auto* values = gradient.const_data_ptr<float>();
    CHECK((values >= begin && values < end) == as_view);
  }
}
