#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// So many steps in a row without an update stop a run.
inline constexpr std::int64_t max_skipped_in_a_row = 10;

/// What the trainer measured in one step. A mean or maximum over no tokens is NaN.
struct StepReport {
  std::int64_t step = 0, trained_tokens = 0, micro_batches = 0;
  double loss = 0, grad_norm = 0, learning_rate = 0;
  double entropy = 0, kl = 0, clip_fraction = 0, left_out_fraction = 0, logprob_gap_mean = 0, logprob_gap_max = 0;
  /// This says why the step made no update, and is empty if it made one.
  std::string skipped;
  /// This counts the steps without an update since the run began.
  std::int64_t skipped_steps = 0;
  /// These are the slowest rank's time, that rank's wait for the summed gradients, and rank 0's stall to publish.
  double train_seconds = 0, reduce_seconds = 0, sync_seconds = 0;
  double peak_memory_mib = 0;
  /// This is the fraction of the prompts' tokens that were in a micro-batch already, and so were not computed again.
  double reused_prompt_share = 0;
  /// This is the fraction of the rows of the forward pass whose products came from the sampler.
  double replayed_share = 0;
  bool published = false;
  /// This is the mean by which the log-probs exceed a teacher's, over the tokens that have one.
  double teacher_kl = NAN;
  /// These are the critic's loss and gradient in its first pass, its mean value, and how much of the returns' variance
  /// that explains.
  double value_loss = NAN, value_grad_norm = NAN, value_mean = NAN, explained_variance = NAN;
  /// This is the fraction of the values that the clip held in the critic's last pass.
  double value_clip_fraction = NAN;
  /// It has only the loss of the held-out rows under the version `step`, and their tokens.
  bool held_out = false;
  /// These are for a model with experts. The first is the fraction of the replayed choices that the trainer would have
  /// made otherwise, and RouteCounts defines the others.
  double routing_mismatch = NAN, expert_peak_load = NAN, idle_experts = NAN;

  TROUPE_WIRE(step, trained_tokens, micro_batches, loss, grad_norm, learning_rate, entropy, kl, clip_fraction,
              left_out_fraction, logprob_gap_mean, logprob_gap_max, skipped, skipped_steps, train_seconds,
              reduce_seconds, sync_seconds, peak_memory_mib, reused_prompt_share, replayed_share, published, teacher_kl,
              value_loss, value_grad_norm, value_mean, explained_variance, value_clip_fraction, held_out,
              routing_mismatch, expert_peak_load, idle_experts)
};

}  // namespace troupe
