#include <ATen/Functions.h>

#include <troupe/engine/train/objective.hpp>

namespace troupe {

TokenLosses grpo_loss(const at::Tensor& logprobs, const at::Tensor& sampled_logprobs, const at::Tensor& advantages) {
  constexpr double low = 0.8, high = 1.2, cap = 3;
  // Far above the cap, where the ratio has no gradient; but an infinite one would make that 0 a NaN.
  const auto ratio = logprobs.sub(sampled_logprobs).clamp_max(20).exp();
  const auto bounded = at::where(advantages.lt(0), ratio.clamp(low, cap), ratio.clamp_max(high));
  return {bounded.mul(advantages).neg(), bounded.ne(ratio).logical_and(advantages.ne(0))};
}

at::Tensor k3_divergence(const at::Tensor& logprobs, const at::Tensor& reference_logprobs) {
  // One token that the policy has all but ruled out must not make the whole step's gradient infinite.
  const auto difference = reference_logprobs.sub(logprobs).clamp_max(20);
  return difference.expm1().sub(difference);
}

}  // namespace troupe
