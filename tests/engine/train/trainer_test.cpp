#include <cmath>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include "support/tensors.hpp"
#include <troupe/engine/schedule/batch_balancer.hpp>
#include <troupe/engine/train/trainer.hpp>

using namespace troupe;
using Catch::Matchers::WithinAbs;
using test::flat;
using test::relative_error;

namespace {

struct Fixture {
  Fixture() {
    config.trainer.optimizer = "sgd";
    config.trainer.learning_rate = 1;
    config.trainer.max_grad_norm = 0;
    std::mt19937 random(1);
    for (const double sign : {1, -1}) {
      Group group{{.prompt = test::random_tokens(random, 9)}};
      for (const std::size_t length : {1, 3, 20, 200}) {
        group.samples.push_back(test::sample_of(test::random_tokens(random, length), length < 10 ? sign : -sign / 2));
      }
      groups.push_back(group);
    }
  }

  std::unique_ptr<Trainer> trainer() const {
    auto made = std::make_unique<Trainer>(model.spec, config, Trainer::Start{.last_step = 100});
    made->weights().load(random_weights(model.spec, 0));
    return made;
  }

  StepReport step(Trainer& trainer, const std::vector<Group>& batch) const {
    trainer.add(BatchBalancer(config).divide({trainer.version() + 1, batch, /*last=*/true}).front());
    while (trainer.has_work()) trainer.run_micro_batch();
    trainer.reduce();
    return trainer.finish_step();
  }

  /// What one step does to the weights.
  at::Tensor change(const std::vector<Group>& batch) {
    const auto fresh = trainer();
    const auto before = flat(fresh->weights());
    report = step(*fresh, batch);
    return flat(fresh->weights()).sub(before);
  }

  Model model = test::tiny_model();
  RunConfig config = test::tiny_run();
  std::vector<Group> groups;
  StepReport report;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "the update is the same however the step is cut into micro-batches") {
  const auto whole = change(groups);
  CHECK(report.micro_batches == 1);
  const auto [tokens, micro_batches] = GENERATE(std::pair(229, 2), std::pair(228, 4), std::pair(1, 8));
  config.trainer.micro_batch_tokens = tokens;
  CHECK(relative_error(change(groups), whole) < 1e-4);
  CHECK(report.micro_batches == micro_batches);
}

TEST_CASE_METHOD(Fixture, "a group of zero advantage costs no work but counts in the denominator") {
  const auto alone = change({groups[0]});
  for (Trajectory& sample : groups[1].samples) sample.advantage = 0;
  CHECK(relative_error(change(groups).mul(2), alone) < 1e-4);
  CHECK(report.trained_tokens == 224);

  config.trainer.weight_decay = 0.1;
  CHECK(change({groups[1]}).abs().max().item<double>() > 0);
  CHECK(report.skipped.empty());
  CHECK(std::isnan(report.entropy));
}

TEST_CASE_METHOD(Fixture, "masked tokens have no loss and leave the denominator") {
  Group group{groups[0].task, {groups[0].samples[3]}};
  const auto with_mask = [&](std::size_t first, std::size_t last) {
    Group masked = group;
    std::fill(&masked.samples[0].loss_mask[first], masked.samples[0].loss_mask.data() + last, 0);
    return change({masked}).mul(report.trained_tokens);
  };
  // Without the middle, plus without the ends, is the whole plus nothing.
  const auto whole = with_mask(0, 0), ends = with_mask(70, 120);
  std::fill_n(group.samples[0].loss_mask.begin(), 70, 0);
  const auto middle = with_mask(120, 200);
  CHECK(report.trained_tokens == 50);
  CHECK(relative_error(ends.add(middle), whole) < 1e-4);
}

TEST_CASE_METHOD(Fixture, "clipping scales the update to the limit") {
  const auto free = change(groups);
  CHECK_THAT(free.norm().item<double>(), WithinAbs(report.grad_norm, 1e-4));
  config.trainer.max_grad_norm = report.grad_norm / 4;
  CHECK(relative_error(change(groups).mul(4), free) < 1e-3);
}

TEST_CASE_METHOD(Fixture,
                 "a step without trainable tokens or finite gradients makes no update, and many stop the run") {
  const bool masked = GENERATE(true, false);
  std::vector<Group> bad = groups;
  for (Group& group : bad) {
    for (Trajectory& sample : group.samples) {
      if (masked) std::ranges::fill(sample.loss_mask, 0);
      sample.advantage = NAN;
    }
  }
  const auto running = trainer();
  const auto before = flat(running->weights());
  for (int i = 1; i <= 9; ++i) {
    const StepReport skipped = step(*running, bad);
    CHECK(skipped.skipped_steps == i);
    CHECK((std::isfinite(skipped.loss) && std::isfinite(skipped.grad_norm) && !skipped.skipped.empty()));
  }
  CHECK(flat(running->weights()).equal(before));
  SECTION("a good step then is an ordinary one") {
    step(*running, groups);
    CHECK(relative_error(flat(running->weights()).sub(before), change(groups)) < 1e-5);
    CHECK_NOTHROW(step(*running, bad));
  }
  SECTION("the tenth is an error if the weights may be its cause, and otherwise left to the coordinator") {
    if (masked) CHECK(step(*running, bad).skipped_steps == 10);
    if (!masked) CHECK_THROWS_WITH(step(*running, bad), Catch::Matchers::ContainsSubstring("10 steps in a row"));
  }
}

TEST_CASE_METHOD(Fixture, "5,000 Adam steps of 1e-6 move a weight of 1 to 0.995") {
  config.trainer.optimizer = "adamw";
  ModelSpec spec;
  spec.parameters = {{ParameterSpec::Kind::scale, {1}}};
  spec.weights = {{"w", {1}}};
  Weights weights(spec);
  const std::array<std::byte, 2> one_in_bf16{std::byte{0x80}, std::byte{0x3F}};
  weights.store({"w", "BF16", {1}}, 0, one_in_bf16);
  Optimizer optimizer(spec, config, {}, 0);
  for (int i = 0; i < 5000; ++i) optimizer.update(weights, {at::ones({1})}, 1e-6, 1);
  CHECK_THAT(weights.tensors()[0].item<double>(), WithinAbs(0.995, 1e-4));
}

TEST_CASE_METHOD(Fixture, "a loss over sequences is the same where the output layer takes its rows in several blocks") {
  config.algorithm.name = "gspo";
  config.algorithm.clip_low = config.algorithm.clip_high = 1;
  config.algorithm.entropy_coef = 0.1;
  const std::vector<Group> many(7, groups[0]);
  const auto in_one_pass = change(many);
  REQUIRE(report.micro_batches == 1);
  REQUIRE(logit_block_rows(report.trained_tokens, model.spec.vocabulary) < report.trained_tokens);
  CHECK(relative_error(in_one_pass, change({groups[0]})) < 1e-4);
}

TEST_CASE("the rate warms up, and decays towards 0") {
  RunConfig::Trainer settings = RunConfig().trainer;
  settings.learning_rate = 8;
  settings.warmup_steps = 2;
  const auto rates = [&] {
    std::vector<double> all;
    for (int step = 1; step <= 6; ++step) all.push_back(std::round(100 * learning_rate(settings, step, 6)) / 100);
    return all;
  };
  CHECK(rates() == std::vector<double>{4, 8, 8, 8, 8, 8});
  settings.schedule = "cosine";
  CHECK(rates() == std::vector<double>{4, 8, 8, 6.83, 4, 1.17});
  settings.schedule = "linear";
  CHECK(rates() == std::vector<double>{4, 8, 8, 6, 4, 2});
  settings.warmup_steps = 0;
  settings.warmup_ratio = 0.3;
  CHECK(rates() == std::vector<double>{4, 8, 8, 6, 4, 2});
  settings.decay_steps = 4;
  CHECK(rates() == std::vector<double>{4, 8, 8, 4, 0, 0});
}

TEST_CASE_METHOD(Fixture, "offloaded moments, which pass through in pieces, give the same bits") {
  const test::TempDir folder;
  config.cluster.offload_dir = folder.path();
  config.trainer.optimizer = "adamw";
  ModelSpec spec;
  spec.parameters = {{ParameterSpec::Kind::scale, {3}}, {ParameterSpec::Kind::projection, {2500, 1001}}};
  spec.weights = {{"small", {3}, 0}, {"large", {2500, 1001}, 1}};
  spec.initial_std = 1;
  const auto after_three_updates = [&] {
    Weights weights = test::seeded_weights(spec, Layout::plain);
    Optimizer optimizer(spec, config, {}, 0);
    for (const int seed : {1, 2, 3})
      optimizer.update(weights, test::seeded_weights(spec, Layout::plain, seed).tensors(), 0.1, 1);
    return at::cat({flat(weights), flat(optimizer.moments()[0]), flat(optimizer.moments()[1])});
  };
  const auto resident = after_three_updates();
  config.trainer.offload = {"optimizer"};
  CHECK(after_three_updates().equal(resident));
}
