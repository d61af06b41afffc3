#include <algorithm>
#include <cmath>

#include <ATen/Functions.h>

#include <troupe/engine/train/objective.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/memory.hpp>

namespace troupe {
namespace {

constexpr std::int64_t max_skipped_in_a_row = 10;

double total(const at::Tensor& values) { return values.sum(at::kDouble).item<double>(); }

double mean(double sum, std::int64_t count) {
  return count > 0 ? sum / static_cast<double>(count) : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

Trainer::Trainer(const ModelSpec& spec, const RunConfig& config, Start start, std::unique_ptr<Collectives> ranks)
    : config_(config),
      ranks_(std::move(ranks)),
      weights_(spec, Weights::Layout::plain),
      gradients_(weights_.tensors(), parameter_stages(spec), config.trainer, ranks_.get()),
      optimizer_(config.trainer, weights_, start.updates),
      version_(start.step),
      last_step_(start.last_step) {}

std::vector<WeightTarget> Trainer::targets() {
  std::vector<WeightTarget> targets{{"", &weights_}};
  for (auto& [prefix, values] : optimizer_.moments()) targets.push_back({prefix, &values});
  return targets;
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

void Trainer::add(Batch batch) {
  ensure(batch.step == version_ + 1 && !has_all_batches_, "a trainer gets one step at a time");
  std::ranges::move(batch.groups, std::back_inserter(pending_));
  trainable_tokens_ = batch.trainable_tokens;
  has_all_batches_ = batch.last;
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
  StageHook stage_done;
  if (ranks_ && has_all_batches_ && pending_.empty())
    stage_done = [&](std::size_t stage) { gradients_.start_sum(stage); };
  const TokenScores scores = score_tokens(weights_, batch.input, batch.trees, batch.targets,
                                          config_.rollout.temperature, loss, between_layers, stage_done);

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

void Trainer::Sums::add(const Sums& other) {
  computed += other.computed;
  micro_batches += other.micro_batches;
  loss += other.loss;
  entropy += other.entropy;
  clipped += other.clipped;
  gap += other.gap;
  seconds = std::max(seconds, other.seconds);
  // The rank that came last has waited for nothing but the sum.
  reduce_seconds = std::min(reduce_seconds, other.reduce_seconds);
  peak_memory_mib = std::max(peak_memory_mib, other.peak_memory_mib);
  on_policy_gap = std::fmax(on_policy_gap, other.on_policy_gap);
}

void Trainer::reduce() {
  ensure(has_all_batches_ && !has_work(), "a step ends after its last micro-batch");
  if (!ranks_) return;
  const double started = steady_seconds();
  gradients_.finish_sum();
  sums_.reduce_seconds = steady_seconds() - started;
  sums_.peak_memory_mib = peak_memory_mib();
  // Each rank adds them in one order, so all come to the same decisions.
  const std::vector<std::string> all = ranks_->gather(wire::encode(sums_));
  sums_ = wire::decode<Sums>(all.front());
  for (const std::string& other : std::span(all).subspan(1)) sums_.add(wire::decode<Sums>(other));
}

StepReport Trainer::finish_step() {
  has_all_batches_ = false;
  const double started = steady_seconds();
  const Sums sums = std::exchange(sums_, {});
  StepReport report{.step = ++version_,
                    .trained_tokens = sums.computed,
                    .micro_batches = sums.micro_batches,
                    .loss = trainable_tokens_ > 0 ? mean(sums.loss, trainable_tokens_) : 0,
                    .grad_norm = sums.computed > 0 ? mean(gradients_.norm(), trainable_tokens_) : 0,
                    .learning_rate = learning_rate(config_.trainer, version_, last_step_),
                    .entropy = mean(sums.entropy, sums.computed),
                    .clip_fraction = mean(sums.clipped, sums.computed),
                    .logprob_gap_mean = mean(sums.gap, sums.computed),
                    .logprob_gap_max = sums.on_policy_gap};
  if (trainable_tokens_ == 0) report.skipped = "every token was masked";
  if (!std::isfinite(report.grad_norm) || !std::isfinite(report.loss)) {
    report.skipped = "the gradient was not finite";
    report.loss = report.grad_norm = 0;
  }
  if (report.skipped.empty()) {
    const double limit = config_.trainer.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (report.grad_norm + 1e-6)) : 1;
    optimizer_.update(report.learning_rate, clip / static_cast<double>(trainable_tokens_));
    skipped_in_a_row_ = 0;
  } else if (++skipped_in_a_row_ == max_skipped_in_a_row) {
    throw Error("{} steps in a row made no update; in the last, {}. Check the reward and the learning rate",
                max_skipped_in_a_row, report.skipped);
  }
  if (sums.computed > 0) gradients_.zero();
  report.skipped_steps = version_ - optimizer_.updates();
  report.train_seconds = sums.seconds + steady_seconds() - started;
  report.reduce_seconds = sums.reduce_seconds;
  report.peak_memory_mib = std::max(sums.peak_memory_mib, peak_memory_mib());
  return report;
}

}  // namespace troupe
