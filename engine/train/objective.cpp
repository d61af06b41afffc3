#include <cmath>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/engine/train/objective.hpp>

namespace troupe {
namespace {

using Level = Algorithm::Level;

/// The bound is far above any clip, where a ratio has no gradient. An infinite ratio would make that 0 a NaN.
at::Tensor ratio_of(const at::Tensor& log_ratio) { return log_ratio.clamp_max(20).exp(); }

}  // namespace

Objective::Objective(const Algorithm& algorithm, const MicroBatch& batch, at::Tensor reference, at::Device device)
    : algorithm_(algorithm),
      sampled_(at::tensor(batch.sampled_logprobs).to(device)),
      advantages_(at::tensor(batch.advantages).to(device)),
      reference_(std::move(reference)),
      other_tokens_(batch.earlier_tokens + batch.later_tokens),
      other_drift_(batch.other_drift) {
  const auto filled_up = [&](std::vector<float> column, float absent) {
    column.resize(batch.advantages.size(), absent);
    return at::tensor(column).to(device);
  };
  if (!batch.token_advantages.empty()) advantages_.add_(filled_up(batch.token_advantages, 0));
  if (!batch.teacher_logprobs.empty()) {
    teacher_ = filled_up(batch.teacher_logprobs, NAN);
    teacher_weights_ = filled_up(batch.teacher_weights, 0);
  }
  const bool by_length = algorithm.aggregation == Algorithm::Aggregation::sequence_mean;
  std::vector<float> weights;
  std::vector<std::int64_t> begins, ends;
  for (const Return& sample : batch.samples) {
    const std::int64_t begin = std::ssize(weights), end = begin + sample.tokens;
    const float weight = by_length ? 1 / static_cast<float>(sample.tokens + other_tokens_) : 1;
    weights.resize(end, batch.idle ? 0 : weight);
    begins.resize(end, begin);
    ends.resize(end, end);
  }
  weights_ = at::tensor(weights).to(device);
  if (!algorithm.needs_whole_sequences()) return;
  begins_ = at::tensor(begins).to(device);
  ends_ = at::tensor(ends).to(device);
}

at::Tensor Objective::over(Level level, const at::Tensor& log_ratios, double others) const {
  if (level == Level::token) return log_ratios;
  ensure(log_ratios.size(0) == begins_.size(0), "a loss over sequences gets all tokens at once");
  const auto running = at::constant_pad_nd(log_ratios.cumsum(0, at::kDouble), {1, 0});
  const auto sums = running.index_select(0, ends_).sub(running.index_select(0, begins_)).add(others);
  return (level == Level::sequence ? sums : sums.div(ends_.sub(begins_).add(other_tokens_)))
      .to(log_ratios.scalar_type());
}

Objective::Terms Objective::policy_terms(const TokenScores& scores, const at::Tensor& sampled,
                                         const at::Tensor& advantages) const {
  // A step makes one update, so the policy that it starts from is the one that has just given these log-probs.
  const at::Tensor &logprobs = scores.logprob, proximal = logprobs.detach();
  if (algorithm_.own.loss) {
    at::Tensor loss = algorithm_.own.loss({logprobs, scores.entropy, sampled, advantages});
    if (!loss.defined() || loss.sizes() != logprobs.sizes() || (logprobs.requires_grad() && !loss.requires_grad())) {
      throw Error("the loss function must give a loss for each token, computed from its logprobs or entropies");
    }
    return {std::move(loss), at::zeros_like(proximal, at::kBool)};
  }
  if (algorithm_.loss == Algorithm::Loss::likelihood) return {logprobs.neg(), at::zeros_like(proximal, at::kBool)};
  auto log_ratio = logprobs.sub(algorithm_.decoupled ? proximal : sampled);
  if (algorithm_.loss == Algorithm::Loss::gspo) {
    // Each token gets the sequence's value, with the token's own gradient. Their mean is the gradient of the sequence's
    // ratio.
    log_ratio = logprobs.sub(proximal).add(
        over(Level::sequence_mean, log_ratio.detach(), algorithm_.decoupled ? 0 : other_drift_));
  }
  const auto ratio = ratio_of(log_ratio);
  const double low = 1 - algorithm_.clip_low, high = 1 + algorithm_.clip_high;
  const bool cispo = algorithm_.loss == Algorithm::Loss::cispo;
  const auto bounded = cispo
                           ? ratio.clamp(low, high).detach()
                           : at::where(advantages.lt(0), ratio.clamp(low, algorithm_.ratio_cap), ratio.clamp_max(high));
  return {(cispo ? bounded.mul(logprobs) : bounded).mul(advantages).neg(),
          bounded.ne(ratio).logical_and(advantages.ne(0))};
}

Objective::Terms Objective::terms(std::int64_t first, const TokenScores& scores) const {
  const auto part = [&](const at::Tensor& all) { return all.narrow(0, first, scores.logprob.size(0)); };
  const at::Tensor &logprobs = scores.logprob, drift = logprobs.detach().sub(part(sampled_));
  at::Tensor advantages = part(advantages_), teacher_kl;
  if (teacher_.defined()) {
    teacher_kl = logprobs.detach().sub(part(teacher_));
    advantages = advantages.sub(teacher_kl.masked_fill(part(teacher_).isnan(), 0).mul(part(teacher_weights_)));
  }
  Terms terms = policy_terms(scores, part(sampled_), advantages);
  terms.teacher_kl = std::move(teacher_kl);
  terms.left_out = at::zeros_like(drift, at::kBool);
  if (algorithm_.importance_weight != Level::none) {
    const auto weight = ratio_of(over(algorithm_.importance_weight, drift, other_drift_));
    terms.loss = terms.loss.mul(weight.clamp_max(algorithm_.importance_cap));
    terms.clipped = weight.gt(algorithm_.importance_cap).logical_and(advantages.ne(0));
  }
  if (algorithm_.importance_mask != Level::none) {
    const auto weight = over(algorithm_.importance_mask, drift, other_drift_).exp();
    terms.left_out = weight.lt(algorithm_.mask_low).logical_or(weight.gt(algorithm_.mask_high));
    terms.loss = terms.loss.masked_fill(terms.left_out, 0);
  }
  if (reference_.defined()) {
    terms.kl = kl_estimate(algorithm_.kl, logprobs, part(reference_));
    terms.loss = terms.loss.add(terms.kl, algorithm_.kl_in_loss);
  }
  if (algorithm_.entropy_coef > 0) terms.loss = terms.loss.sub(scores.entropy, algorithm_.entropy_coef);
  terms.loss = terms.loss.mul(part(weights_));
  return terms;
}

at::Tensor kl_estimate(Algorithm::Kl estimator, const at::Tensor& logprobs, const at::Tensor& reference) {
  const auto difference = reference.sub(logprobs);
  if (estimator == Algorithm::Kl::k1) return difference.neg();
  if (estimator == Algorithm::Kl::k2) return difference.square().div(2);
  // Both bounds are verl's. Without the second, one token that the policy has all but ruled out has a gradient in the
  // thousands. Without the first, its gradient would be 0 times infinity.
  const auto bounded = difference.clamp_max(20);
  return bounded.expm1().sub(bounded).clamp_max(10);
}

}  // namespace troupe
