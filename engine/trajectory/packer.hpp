#pragma once

#include <deque>
#include <vector>

#include <troupe/engine/trajectory/return.hpp>
#include <troupe/models/heads/vocabulary.hpp>

namespace troupe {

/// One packed forward and backward pass. What its prompts begin with is in it once.
struct MicroBatch {
  Forest forest;
  /// These have an entry per trained token.
  Targets targets;
  std::vector<float> sampled_logprobs, advantages;
  /// These end after the last sample that has the column of that name. Before that, a sample without it has NaN for
  /// the teacher's log-probs and else 0.
  std::vector<float> token_advantages, teacher_logprobs, teacher_weights;
  /// This is the oldest version that drew any token of the same sample.
  std::vector<std::int64_t> oldest_versions;
  /// There is an entry for each sample with a trained token, in their order.
  std::vector<Return> samples;
  /// These count the tokens of its groups' prompts, and those of them that have the rows of an earlier group.
  std::int64_t prompt_tokens = 0, reused_tokens = 0;
  /// Its loss is 0 whatever the tokens: it only keeps a replica in step with the others.
  bool idle = false;

  /// A tree that is too large is split into pieces, which follow each other. Each is a micro-batch with that one
  /// sample. These count the sample's trained tokens in the pieces before this one, and in those after it.
  std::int64_t earlier_tokens = 0, later_tokens = 0;
  /// A loss over whole sequences needs this sum of the other pieces' log-probs less their sampled ones. The trainer
  /// makes so many forward passes to measure it, before it trains on this micro-batch and on those that came with it.
  double other_drift = 0;
  std::int64_t measuring_passes = 0;

  bool is_piece() const { return earlier_tokens + later_tokens > 0; }
  std::int64_t trained_tokens() const { return std::ssize(targets.tokens); }
};

/// Takes samples from the front of `groups` until the next group would pass `max_tokens`. A group that is too large by
/// itself is split and repeats its prompt, and a sequence that is too large runs alone.
MicroBatch take_micro_batch(std::deque<Group>& groups, std::int64_t max_tokens);

/// Returns that micro-batch, unless it is a tree that is too large. Each piece of that repeats the tokens that its own
/// follow, and has no more rows than `max_tokens` or the tree's longest path.
std::deque<MicroBatch> take_pieces(std::deque<Group>& groups, std::int64_t max_tokens);

/// Packs all the groups, and leaves out any micro-batch that trains no token.
std::deque<MicroBatch> pack(std::vector<Group> groups, std::int64_t max_tokens);

MicroBatch idle_micro_batch();

}  // namespace troupe
