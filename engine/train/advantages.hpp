#pragma once

#include <span>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/engine/trajectory/return.hpp>

namespace troupe {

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
