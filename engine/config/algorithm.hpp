#pragma once

#include <cstdint>

#include <troupe/engine/config/own_parts.hpp>

namespace troupe {

struct RunConfig;

/// The run file's section `algorithm`, with its preset resolved. docs/algorithms.md has the formulas.
struct Algorithm {
  enum class Advantage : std::uint8_t {
    group_std,
    group_mean,
    leave_one_out,
    batch_std,
    group_mean_batch_std,
    gae,
    none
  };
  enum class Loss : std::uint8_t { clipped, gspo, cispo, likelihood };
  enum class Aggregation : std::uint8_t { token_mean, sequence_mean, sequence_sum, constant };
  enum class Kl : std::uint8_t { k1, k2, k3 };
  /// What a ratio is taken over. Over a sequence it is the product of the tokens', or their geometric mean.
  enum class Level : std::uint8_t { none, token, sequence, sequence_mean };

  explicit Algorithm(const RunConfig& config, OwnParts own_parts = {});

  /// Whether a group with equal rewards is known to have no advantages.
  bool compares_within_groups() const {
    return !own.advantage && advantage != Advantage::batch_std && advantage < Advantage::gae;
  }
  bool normalizes_over_step() const;
  /// Whether no advantage is known before all groups of the step are scored.
  bool needs_whole_step() const { return normalizes_over_step() || kl_in_reward > 0 || advantage == Advantage::gae; }
  /// Whether a group without advantages still has a gradient, or may yet get them.
  bool needs_every_group() const {
    return kl_in_loss > 0 || kl_in_reward > 0 || entropy_coef > 0 || own.loss || advantage == Advantage::gae ||
           loss == Loss::likelihood;
  }
  /// Whether a token's loss depends on the log-probs of the others in its completion.
  bool needs_whole_sequences() const;
  /// Returns what the sum of a step's weighted losses is divided by, given its trainable tokens and samples.
  double divisor(std::int64_t tokens, std::int64_t samples) const;

  /// They take the place of `advantage` and `loss`.
  OwnParts own;
  Advantage advantage;
  Loss loss;
  Aggregation aggregation;
  double clip_low, clip_high;
  /// Each is infinite where there is no cap.
  double ratio_cap, importance_cap;
  bool dynamic_sampling, mask_cut_off, decoupled;
  std::int64_t max_filtered, overlong_tokens, max_tokens;
  /// With an agent, `max_tokens` does not count the context between the turns.
  bool limits_sampled_tokens;
  double overlong_penalty;
  Kl kl;
  /// The coefficient is one of these, and the other is 0.
  double kl_in_loss, kl_in_reward;
  double entropy_coef;
  Level importance_weight, importance_mask;
  double mask_low, mask_high;
  double gamma, lambda;
};

}  // namespace troupe
