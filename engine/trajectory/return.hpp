#pragma once

#include <algorithm>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// What advantages are worked out from, for one sample.
struct Return {
  /// These two name its group.
  std::int64_t epoch = 0, row = 0;
  /// This is the sample's reward, less all penalties. NaN leaves the sample out.
  double score = 0;
  /// This counts the sample's trained tokens.
  std::int64_t tokens = 0;
  /// The return at a token lacks the penalties of those before it. These sum that difference, and its square.
  double surplus = 0, surplus_squares = 0;

  TROUPE_WIRE(epoch, row, score, tokens, surplus, surplus_squares)
};

inline Return return_of(const Task& task, const Trajectory& sample) {
  return {task.epoch, task.row, sample.reward - sample.penalty, std::ranges::count(sample.loss_mask, 1)};
}

}  // namespace troupe
