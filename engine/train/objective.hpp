#pragma once

#include <ATen/core/Tensor.h>

namespace troupe {

struct TokenLosses {
  at::Tensor loss;
  /// True where the clip or the cap has taken the token's gradient away.
  at::Tensor clipped;
};

/// GRPO's loss per token. With r = exp(logprob - sampled_logprob) it is max(-A r, -A clip(r, 0.8, 1.2)), and at most
/// -3 A where the advantage A is negative.
TokenLosses grpo_loss(const at::Tensor& logprobs, const at::Tensor& sampled_logprobs, const at::Tensor& advantages);

/// The k3 estimate of the KL divergence from the reference, per token: exp(d) - d - 1, with d = reference - logprob.
at::Tensor k3_divergence(const at::Tensor& logprobs, const at::Tensor& reference_logprobs);

}  // namespace troupe
