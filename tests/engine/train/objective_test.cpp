#include <cmath>
#include <numbers>

#include "support/models.hpp"
#include <troupe/engine/train/objective.hpp>

using namespace troupe;

namespace {

using Values = std::vector<double>;

/// One completion, whose tokens have log-probs of -3 now.
struct Fixture {
  Fixture() { config.algorithm.decoupled = false; }

  /// Checks its summed loss, and the slope in each log-prob. `ratios` are those of now to when they were sampled.
  void check(double advantage, const Values& ratios, double loss, const Values& slopes) const {
    CAPTURE(advantage, ratios);
    Trajectory sample = test::sample_of(std::vector<std::int32_t>(ratios.size()), advantage);
    std::ranges::transform(ratios, sample.logprobs.begin(), [](double ratio) { return -3 - std::log(ratio); });
    // Behind another sequence, which must not leak into it.
    const Group group{{.prompt = {1}}, {test::sample_of({1}, 1), sample}};
    const Algorithm algorithm(config);
    const std::int64_t count = 1 + std::ssize(ratios);
    const auto logprobs = at::full({count}, -3.0).requires_grad_();
    const Objective objective(algorithm, pack({group}, 100).front(),
                              algorithm.kl_in_loss > 0 ? at::full({count}, -2.0) : at::Tensor(), at::kCPU);
    const auto sum = objective.terms(0, {logprobs, at::full({count}, 4.0)}).loss.slice(0, 1).sum();
    sum.backward();
    CHECK(std::abs(sum.item<double>() - loss) < 1e-4);
    for (std::int64_t i = 1; i < count; ++i) CHECK(std::abs(logprobs.grad()[i].item<double>() - slopes[i - 1]) < 1e-4);
  }

  RunConfig config;
};

}  // namespace

TEST_CASE_METHOD(Fixture, "GRPO's loss is clipped on the side that would gain, and capped") {
  check(0.5, {0.1, 1.19, 1.3, 1e60}, -0.5 * (0.1 + 1.19 + 1.2 + 1.2), {-0.05, -0.595, 0, 0});
  check(-2, {0.79, 0.9, 2.9, 3.1, 1e60}, 2 * (0.8 + 0.9 + 2.9 + 3 + 3), {0, 1.8, 5.8, 0, 0});
  check(0, {1e60}, 0, {0});
}

TEST_CASE_METHOD(Fixture, "DAPO clips higher") {
  config.algorithm.name = "dapo";
  check(1, {1.27, 1.29}, -2.55, {-1.27, 0});
  check(-1, {0.79, 5}, 5.8, {0, 5});
}

TEST_CASE_METHOD(Fixture, "GSPO clips the geometric mean of a sequence's ratios") {
  config.algorithm.name = "gspo";
  check(1, {2, 0.5}, -1, {-0.5, -0.5});
  check(1, {1.002, 1}, -1.0004, {0, 0});
  check(-1, {4, 1}, 2, {1, 1});
  check(-1, {0.25, 1}, 0.9997, {0, 0});
}

TEST_CASE_METHOD(Fixture, "CISPO clips the weight, and keeps every token's gradient") {
  config.algorithm.name = "cispo";
  check(2, {0.01, 7}, 2 * 3 * 5.01, {-0.02, -10});
}

TEST_CASE_METHOD(Fixture, "the decoupled loss has a ratio of 1, and a truncated weight per token or sequence") {
  config.algorithm.decoupled = true;
  check(1, {0.5, 1.5, 3}, -4, {-0.5, -1.5, -2});
  config.algorithm.importance_weight = "sequence";
  check(1, {0.5, 3}, -3, {-1.5, -1.5});
  check(1, {2, 3}, -4, {-2, -2});
  config.algorithm.importance_cap = 0;
  check(1, {2, 3}, -12, {-6, -6});
  config.algorithm.importance_weight = "none";
  check(1, {2, 3}, -2, {-1, -1});
}

TEST_CASE_METHOD(Fixture, "the importance mask leaves out tokens or sequences") {
  config.algorithm.decoupled = true;
  config.algorithm.importance_mask = "token";
  check(1, {0.4, 1.5, 2.1}, -1.5, {0, -1.5, 0});
  config.algorithm.importance_mask = "sequence";
  check(1, {0.4, 1.5}, -1.9, {-0.4, -1.5});
  check(1, {1.5, 1.5}, 0, {0, 0});
  config.algorithm.importance_mask = "sequence_mean";
  check(1, {1.5, 1.5}, -3, {-1.5, -1.5});
  check(1, {0.1, 1.5}, 0, {0, 0});
}

TEST_CASE_METHOD(Fixture, "the KL estimates and the entropy bonus are added to each token's loss") {
  config.algorithm.kl_coef = 0.1;
  check(0, {1}, 0.1 * (std::numbers::e - 2), {0.1 * (1 - std::numbers::e)});
  config.algorithm.kl_estimator = "k2";
  check(0, {1}, 0.05, {-0.1});
  config.algorithm.kl_estimator = "k1";
  config.algorithm.entropy_coef = 0.01;
  check(0, {1}, -0.1 - 0.04, {0.1});
}

TEST_CASE_METHOD(Fixture, "every preset corrects by a weight, unless the run has a clip of its own") {
  config.algorithm.decoupled.reset();
  for (const char* name : {"grpo", "dr_grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo"}) {
    config.algorithm.name = name;
    CHECK(Algorithm(config).importance_weight == Algorithm::Level::token);
  }
  config.algorithm.name = "grpo";
  check(1, {0.5, 1.5}, -2, {-0.5, -1.5});
  config.algorithm.clip_high = 0.3;
  check(1, {0.5, 1.5}, -1.8, {-0.5, 0});
}

TEST_CASE("k3 has verl's gradient and k2 has TRL's, for a token 10 below the reference") {
  for (const auto& [estimator, slope] : {std::pair(Algorithm::Kl::k3, 0.0), std::pair(Algorithm::Kl::k2, -10.0)}) {
    const auto logprob = at::full({1}, -11.0).requires_grad_();
    kl_estimate(estimator, logprob, at::full({1}, -1.0)).sum().backward();
    CHECK(logprob.grad().item<double>() == slope);
  }
}
