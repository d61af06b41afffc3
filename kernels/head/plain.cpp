#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe::plain {

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard) {
  const at::AutoGradMode gradients(gradient != nullptr);
  const auto x = widened(hidden).detach().requires_grad_(), matrix = widened(weight).detach().requires_grad_();
  const auto logits = x.mm(matrix.t()).div(temperature);
  const auto is_target =
      at::arange(shard.first, shard.first + weight.size(0), targets.options()).eq(targets.unsqueeze(1));
  // For each shard and row, this holds the log of the sum of exponentials, the mean logit, and the target's logit or 0.
  const auto own = at::stack({logits.logsumexp(1), logits.softmax(1).mul(logits).sum(1), logits.mul(is_target).sum(1)});
  const auto all = shard.gather ? shard.gather(own.detach()) : own.detach().unsqueeze(0);
  const auto log_sum = all.select(1, 0).logsumexp(0), mean = all.select(1, 0).softmax(0).mul(all.select(1, 1)).sum(0);
  // These terms have the value 0. Through them, this shard's logits get their gradient.
  const auto moved = [](const at::Tensor& term) { return term.sub(term.detach()); };
  const auto probabilities = logits.sub(log_sum.unsqueeze(1)).exp();
  const auto mass = moved(probabilities.sum(1));
  const TokenScores scores{
      all.select(1, 2).sum(0).sub(log_sum).add(moved(own[2])).sub(mass),
      log_sum.sub(mean).sub(moved(probabilities.mul(logits.detach().sub(mean.unsqueeze(1))).sum(1)))};
  if (gradient != nullptr) {
    gradient->loss(0, scores).backward();
    gradient->hidden = x.grad().to(hidden.scalar_type());
    if (gradient->weight.defined()) gradient->weight.add_(matrix.grad());
  }
  return {scores.logprob.detach(), scores.entropy.detach()};
}

}  // namespace troupe::plain
