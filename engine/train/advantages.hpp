#pragma once

#include <span>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/engine/trajectory/return.hpp>

namespace troupe {

struct Advantages {
  /// This is the advantage of each sample's first token.
  std::vector<double> values;
  /// A later token has this many times its surplus more.
  double per_surplus = 0;
};

/// `returns` are whole groups, in any order, and a whole step if the estimator normalises over that.
Advantages estimate_advantages(Algorithm::Advantage estimator, std::span<const Return> returns);

/// Returns the generalized advantage estimate of each of one sample's trained tokens, from their rewards and the values
/// of the states before them. The value after the last is 0.
std::vector<float> estimate_gae(std::span<const float> rewards, std::span<const float> values, double gamma,
                                double lambda);

/// Masks the samples that are not to be trained on, and sets the penalty for length. A reward that is not finite
/// becomes NaN.
void apply_rules(const Algorithm& algorithm, Group& group);

/// Sets the groups' advantages, without any KL penalty, which only the trainers know. Throws Error if a program's own
/// function fails.
void set_advantages(const Algorithm& algorithm, std::span<Group* const> groups);

/// Whether the rewards that are numbers are all equal.
bool has_equal_rewards(const Group& group);

/// Returns false if every advantage is 0, and no stage has added to them.
bool has_signal(const Group& group);

}  // namespace troupe
