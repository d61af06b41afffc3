#pragma once

#include <functional>
#include <string_view>

namespace troupe {

/// What a reward sees of one sample.
struct Completion {
  std::string_view text;
  /// The row's answer field as the file spells it; empty if it has none.
  std::string_view answer;
};

/// Scores a completion. NaN or infinity leaves it out of its group; an exception stops the run.
using RewardFunction = std::function<double(const Completion&)>;

}  // namespace troupe
