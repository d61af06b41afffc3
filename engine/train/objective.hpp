#pragma once

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/trajectory/packer.hpp>

namespace troupe {

/// The losses of a micro-batch's trained tokens, from their scores under the weights that are being trained.
class Objective {
 public:
  /// Each has an entry per token.
  struct Terms {
    /// It includes the token's weight in the aggregation, but is not yet divided by Algorithm::divisor().
    at::Tensor loss;
    /// Whether a clip or a cap has bounded its ratio or its importance weight, and whether the importance mask has left
    /// it out.
    at::Tensor clipped, left_out;
    /// It is undefined without a KL term in the loss.
    at::Tensor kl;
    /// It says by how much a token's log-prob exceeds the teacher's. It is NaN for a token without one, and undefined
    /// if none has one.
    at::Tensor teacher_kl;
  };

  /// `reference` has the log-probs under the original model, if the loss has a KL term.
  Objective(const Algorithm& algorithm, const MicroBatch& batch, at::Tensor reference, at::Device device);

  /// Returns the terms of the tokens from `first` on. They must be all, if the algorithm needs whole sequences.
  Terms terms(std::int64_t first, const TokenScores& scores) const;

  const at::Tensor& sampled_logprobs() const { return sampled_; }

 private:
  /// Returns the loss of the algorithm or the program alone, and where it is clipped.
  Terms policy_terms(const TokenScores& scores, const at::Tensor& sampled, const at::Tensor& advantages) const;
  /// Gives each token the log of its ratio at that level, from those of the single tokens. `others` is their sum
  /// over the other pieces of a tree.
  at::Tensor over(Algorithm::Level level, const at::Tensor& log_ratios, double others) const;

  const Algorithm& algorithm_;
  at::Tensor sampled_, advantages_, reference_;
  /// Both are 0 unless the micro-batch is a piece of a tree.
  std::int64_t other_tokens_;
  double other_drift_;
  /// They are undefined unless a token has a teacher.
  at::Tensor teacher_, teacher_weights_;
  /// These hold each token's weight in the aggregation, and where its sequence begins and ends.
  at::Tensor weights_, begins_, ends_;
};

/// With d = reference - logprob: k1 is -d, k2 is d^2 / 2, and k3 is exp(d) - d - 1, but at most 10.
at::Tensor kl_estimate(Algorithm::Kl estimator, const at::Tensor& logprobs, const at::Tensor& reference);

}  // namespace troupe
