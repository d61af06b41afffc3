#include <algorithm>
#include <array>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.hpp"
#include "support/ranks.hpp"
#include <troupe/engine/schedule/dealer.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/models/family.hpp>

using namespace troupe;
using test::flat;

namespace {

/// A model with a last parameter that no pass uses.
ModelSpec small_spec(const char* family, bool tied) {
  ModelSpec spec = read_spec({{"model_type", family},
                              {"tie_word_embeddings", tied},
                              {"vocab_size", 12},
                              {"hidden_size", 24},
                              {"intermediate_size", 50},
                              {"num_hidden_layers", 3},
                              {"num_attention_heads", 2},
                              {"n_embd", 24},
                              {"n_layer", 3},
                              {"n_head", 2},
                              {"n_positions", 256},
                              {"initializer_range", 0.2}},
                             "config.json");
  spec.weights.push_back({"unused", {5, 7}, static_cast<int>(spec.parameters.size())});
  spec.parameters.push_back({ParameterSpec::Kind::projection, {5, 7}});
  return spec;
}

StepReport finish(Trainer& trainer, const LayerHook& between_layers = {}) {
  while (trainer.has_work()) trainer.run_micro_batch(between_layers);
  trainer.reduce();
  return trainer.finish_step();
}

struct Fixture {
  Fixture() {
    config.trainer.optimizer = "sgd";
    config.trainer.learning_rate = 0.3;
    config.trainer.max_grad_norm = 0;
    config.trainer.micro_batch_tokens = 40;
  }

  std::unique_ptr<Trainer> trainer(std::unique_ptr<Collectives> group = nullptr) const {
    auto made = std::make_unique<Trainer>(spec, config, Trainer::Start{.last_step = 100}, std::move(group));
    made->targets().front().weights->load(random_weights(spec, 0));
    return made;
  }

  void form(std::size_t size) {
    alone = trainer();
    for (auto& group : test::form_group(size)) ranks.push_back(trainer(std::move(group)));
  }

  /// With log-probs near those of the present weights: some ratios are clipped, and none lies on the edge.
  Group record(std::initializer_list<std::size_t> lengths) {
    Group group{{.prompt = test::random_tokens(random, 1 + random() % 9)}};
    for (const std::size_t length : lengths) {
      group.samples.push_back(
          test::sample_of(test::random_tokens(random, length), group.samples.size() % 2 ? -0.5 : 1));
    }
    std::deque<Group> whole{group};
    const MicroBatch batch = take_micro_batch(whole, 1000);
    const auto logprobs = score_tokens(ranks[0]->weights(), batch.input, batch.trees, batch.targets, 1).logprob;
    const auto* next = logprobs.const_data_ptr<float>();
    for (Sample& sample : group.samples) {
      for (float& logprob : sample.logprobs) logprob = *next++ + std::array{0.F, 0.F, 0.1F, -0.5F, 0.5F}[random() % 5];
    }
    return group;
  }

  /// Takes a step on the ranks, and the same on one rank from the same weights.
  void check_step(const std::vector<Group>& groups, const std::vector<std::vector<Batch>>& deals) {
    alone->targets().front().weights->load(ranks[0]->weights().sources());
    const auto before = flat(alone->weights());
    alone->add(Dealer(1).deal({alone->version() + 1, groups, /*last=*/true}).front());
    const StepReport expected = finish(*alone);
    test::on_each_rank(ranks.size(), [&](std::size_t rank) {
      use_threads(1);
      for (const auto& hands : deals) {
        while (ranks[rank]->has_work()) ranks[rank]->run_micro_batch();
        ranks[rank]->add(hands[rank]);
      }
      const StepReport own = finish(*ranks[rank]);
      if (rank == 0) report = own;
    });
    const auto wanted = flat(alone->weights()).sub(before), got = flat(ranks[0]->weights()).sub(before);
    REQUIRE(wanted.norm().item<double>() > 1e-2);
    REQUIRE(got.sub(wanted).norm().div(wanted.norm()).item<double>() < 1e-4);
    for (const auto& rank : ranks) REQUIRE(flat(rank->weights()).equal(flat(ranks[0]->weights())));
    REQUIRE(report.trained_tokens == expected.trained_tokens);
    REQUIRE(std::abs(report.loss - expected.loss) < 1e-5);
    REQUIRE(std::abs(report.grad_norm / expected.grad_norm - 1) < 1e-4);
  }

  /// Each step's groups arrive in two batches, and need several micro-batches.
  void check_steps(int steps) {
    Dealer dealer(ranks.size());
    std::int64_t micro_batches = 0;
    for (std::int64_t step = 1; step <= steps; ++step) {
      CAPTURE(step);
      std::vector<Group> groups(2 + random() % 4);
      for (Group& group : groups) group = record({1 + random() % 20, 1 + random() % 20, 1 + random() % 20});
      const auto cut = groups.begin() + static_cast<std::ptrdiff_t>(random() % groups.size());
      check_step(groups, {dealer.deal({step, {groups.begin(), cut}}), dealer.deal({step, {cut, groups.end()}, true})});
      micro_batches += report.micro_batches;
    }
    CHECK(micro_batches > steps * std::ssize(ranks));
    CHECK(ranks[0]->weights().tensors().back().equal(trainer()->weights().tensors().back()));
  }

  ModelSpec spec = small_spec("llama", /*tied=*/true);
  RunConfig config = test::tiny_run();
  std::mt19937 random{1};
  std::unique_ptr<Trainer> alone;
  std::vector<std::unique_ptr<Trainer>> ranks;
  StepReport report;
};

/// A group of one that notes what it is given.
struct Recorder : Collectives {
  void start_sum(std::span<float> values, std::shared_ptr<void> /*owner*/) override {
    buckets.push_back(values);
    as_given.insert(as_given.end(), values.begin(), values.end());
  }
  void wait() override {
    for (const std::span<float> bucket : buckets) at_the_end.insert(at_the_end.end(), bucket.begin(), bucket.end());
  }
  std::vector<std::string> gather(const std::string& own) override { return {own}; }

  std::vector<std::span<float>> buckets;
  std::vector<float> as_given, at_the_end;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "100 SGD steps on 2 and 3 ranks each match one rank's step from the same weights") {
  const std::size_t size = GENERATE(2, 3);
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = GENERATE(25.0, 0.003);
  CAPTURE(size, config.trainer.gradient_as_bucket_view, config.trainer.gradient_bucket_mib);
  form(size);
  check_steps(100);
}

TEST_CASE_METHOD(Fixture, "ranks agree with one rank on biases, an untied output layer and clipping") {
  const char* family = GENERATE("llama", "gpt2");
  spec = small_spec(family, GENERATE(true, false));
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = 0.001;
  config.trainer.max_grad_norm = 0.2;
  form(2);
  check_steps(5);
}

TEST_CASE_METHOD(Fixture, "ranks with 5, 1 and 0 micro-batches give one rank's gradient") {
  config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = 0.003;
  form(3);
  const std::vector<Group> groups{record({30, 30, 30, 30, 30}), record({3, 4})};
  check_step(groups, {{{1, {groups[0]}, true, 157}, {1, {groups[1]}, true, 157}, {1, {}, true, 157}}});
  CHECK(report.micro_batches == 6);
}

TEST_CASE_METHOD(Fixture,
                 "completions of 1, 3, 20 and 200 tokens give one gradient in any micro-batches on any ranks") {
  config.trainer.micro_batch_tokens = GENERATE(1000, 215, 1);
  form(GENERATE(2, 3));
  const std::vector<Group> groups{record({1, 3, 20, 200})};
  check_step(groups, {Dealer(ranks.size()).deal({1, groups, true})});
}

TEST_CASE_METHOD(Fixture, "buckets start during the last backward pass, each once it is final") {
  spec = small_spec(GENERATE("llama", "gpt2"), /*tied=*/true);
  const bool as_view = config.trainer.gradient_as_bucket_view = GENERATE(true, false);
  config.trainer.gradient_bucket_mib = 0.003;
  auto owned = std::make_unique<Recorder>();
  const Recorder& recorder = *owned;
  ranks.push_back(trainer(std::move(owned)));
  ranks[0]->add({1, {record({30, 30})}, true, 60});
  ranks[0]->run_micro_batch();
  CHECK(recorder.buckets.empty());

  std::vector<std::size_t> started;
  finish(*ranks[0], [&] { started.push_back(recorder.buckets.size()); });
  // Three layers forward, then back. The last of these calls is before layer 0's backward pass.
  REQUIRE(started.size() == 6);
  CHECK((started[2] == 0 && started[4] > 0 && started[5] > started[4] && recorder.buckets.size() > started[5]));
  CHECK((recorder.as_given == recorder.at_the_end));

  const float *begin = recorder.buckets.front().data(), *end = begin + recorder.as_given.size();
  for (const at::Tensor& parameter : ranks[0]->weights().tensors()) {
    const auto* gradient = parameter.grad().const_data_ptr<float>();
    CHECK((gradient >= begin && gradient < end) == as_view);
  }
}
