#pragma once

#include <span>

#include <troupe/engine/rollout/samples.hpp>
#include <troupe/engine/train/algorithm.hpp>

namespace troupe {

/// What advantages are worked out from, for one sample.
struct Return {
  /// These two name its group.
  std::int64_t epoch = 0, row = 0;
  /// Its reward, less all penalties. NaN leaves it out.
  double score = 0;
  /// Its trained tokens.
  std::int64_t tokens = 0;
  /// The return at a token lacks the penalties of those before it. These sum that difference, and its square.
  double surplus = 0, surplus_squares = 0;

  TROUPE_WIRE(epoch, row, score, tokens, surplus, surplus_squares)
};

Return return_of(const Request& request, const Sample& sample);

struct Advantages {
  /// Of each sample's first token.
  std::vector<double> values;
  /// A later token has this many times its surplus more.
  double per_surplus = 0;
};

/// `returns` are whole groups, in any order, and a whole step if the estimator normalises over that.
Advantages estimate_advantages(Algorithm::Advantage estimator, std::span<const Return> returns);

/// Masks the samples that are not to be trained on, and sets the penalty for length. A reward that is not finite
/// becomes NaN.
void apply_rules(const Algorithm& algorithm, Group& group);

/// Without any KL penalty, which only the trainers know. Throws Error if a program's own function fails.
void set_advantages(const Algorithm& algorithm, std::span<Group* const> groups);

/// Of those that are numbers.
bool has_equal_rewards(const Group& group);

/// False if every advantage is 0.
bool has_signal(const Group& group);

}  // namespace troupe
