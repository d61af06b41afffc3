#include <algorithm>
#include <cmath>

#include <ATen/Functions.h>

#include <troupe/engine/reward/rewards.hpp>
#include <troupe/engine/train/objective.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>

namespace troupe {
namespace {

constexpr std::int64_t max_skipped_in_a_row = 10;

double total(const at::Tensor& values) { return values.sum(at::kDouble).item<double>(); }

double mean(double sum, std::int64_t count) {
  return count > 0 ? sum / static_cast<double>(count) : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

Trainer::Trainer(const ModelSpec& spec, const RunConfig& config, Start start)
    : config_(config),
      weights_(spec, Weights::Layout::plain),
      optimizer_(config.trainer, weights_, start.updates),
      version_(start.step),
      last_step_(start.last_step) {}

WeightSink Trainer::sink() {
  WeightSink sink{{"", &weights_}};
  for (auto& [prefix, values] : optimizer_.moments()) sink.push_back({prefix, &values});
  return sink;
}

TensorSources Trainer::moments(bool copy) {
  TensorSources all;
  for (const auto& [prefix, values] : optimizer_.moments()) {
    std::ranges::move(values.sources(copy, prefix), std::back_inserter(all));
  }
  return all;
}

void Trainer::check_weights() const {
  // The largest number of half precision. No working model comes near it, and a diverged one need not reach infinity.
  constexpr double max_rms = 65504;
  const auto is_sane = [](const at::Tensor& tensor) {
    return sum_of_squares(tensor) <= max_rms * max_rms * static_cast<double>(tensor.numel());
  };
  if (std::ranges::all_of(weights_.tensors(), is_sane)) return;
  throw Error("the weights have overflowed by step {}, and are not saved. Lower the learning rate", version_);
}

void Trainer::add(std::vector<Group> groups) {
  for (Group& group : groups) {
    std::int64_t trainable = 0;
    for (const Sample& sample : group.samples) trainable += std::ranges::count(sample.loss_mask, 1);
    sums_.trainable += trainable;
    if (trainable > 0 && has_signal(group)) pending_.push_back(std::move(group));
  }
}

void Trainer::run_micro_batch(const LayerHook& between_layers) {
  const double started = steady_seconds();
  const MicroBatch batch = take_micro_batch(pending_, config_.trainer.micro_batch_tokens);
  if (batch.targets.empty()) return;
  const auto on_device = [&](const auto& values) { return at::tensor(values).to(weights_.device()); };
  const at::Tensor sampled = on_device(batch.sampled_logprobs), advantages = on_device(batch.advantages);
  const auto loss = [&](std::int64_t first, const TokenScores& rows) {
    const std::int64_t count = rows.logprob.size(0);
    return grpo_loss(rows.logprob, sampled.narrow(0, first, count), advantages.narrow(0, first, count)).loss.sum();
  };
  const TokenScores scores = score_tokens(weights_, batch.input, batch.trees, batch.targets,
                                          config_.rollout.temperature, loss, between_layers);

  const TokenLosses losses = grpo_loss(scores.logprob, sampled, advantages);
  const auto gap = scores.logprob.sub(sampled).abs();
  if (const auto on_policy = gap.masked_select(on_device(batch.oldest_versions).eq(version_)); on_policy.numel() > 0) {
    sums_.on_policy_gap = std::fmax(sums_.on_policy_gap, on_policy.max().item<double>());
  }
  sums_.gap += total(gap);
  sums_.loss += total(losses.loss);
  sums_.clipped += total(losses.clipped);
  sums_.entropy += total(scores.entropy);
  sums_.computed += std::ssize(batch.targets);
  ++sums_.micro_batches;
  sums_.seconds += steady_seconds() - started;
}

StepReport Trainer::finish_step() {
  ensure(!has_work(), "a step ends after its last micro-batch");
  const double started = steady_seconds();
  const Sums sums = std::exchange(sums_, {});
  StepReport report{.step = ++version_,
                    .trained_tokens = sums.computed,
                    .micro_batches = sums.micro_batches,
                    .loss = sums.trainable > 0 ? mean(sums.loss, sums.trainable) : 0,
                    .grad_norm = sums.computed > 0 ? mean(optimizer_.gradient_norm(), sums.trainable) : 0,
                    .learning_rate = learning_rate(config_.trainer, version_, last_step_),
                    .entropy = mean(sums.entropy, sums.computed),
                    .clip_fraction = mean(sums.clipped, sums.computed),
                    .logprob_gap_mean = mean(sums.gap, sums.computed),
                    .logprob_gap_max = sums.on_policy_gap};
  if (sums.trainable == 0) report.skipped = "every token was masked";
  if (!std::isfinite(report.grad_norm) || !std::isfinite(report.loss)) {
    report.skipped = "the gradient was not finite";
    report.loss = report.grad_norm = 0;
  }
  if (report.skipped.empty()) {
    const double limit = config_.trainer.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (report.grad_norm + 1e-6)) : 1;
    optimizer_.update(report.learning_rate, clip / static_cast<double>(sums.trainable));
    skipped_in_a_row_ = 0;
  } else if (++skipped_in_a_row_ == max_skipped_in_a_row) {
    throw Error("{} steps in a row made no update; in the last, {}. Check the reward and the learning rate",
                max_skipped_in_a_row, report.skipped);
  }
  if (sums.computed > 0) optimizer_.zero_gradients();
  report.skipped_steps = version_ - optimizer_.updates();
  report.train_seconds = sums.seconds + steady_seconds() - started;
  return report;
}

}  // namespace troupe
