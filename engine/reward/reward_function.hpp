#pragma once

#include <functional>
#include <string_view>

namespace troupe {

/// What a reward sees of one sample.
struct Completion {
  /// With tools, it is the model's last turn.
  std::string_view text;
  /// This is the row's answer field as the file spells it, and is empty if the row has none.
  std::string_view answer;
  /// These are the row's data source, and the whole row as a JSON object. Each is empty where there is none.
  std::string_view source{}, fields{};
  /// With tools, it is the whole episode as a JSON list of messages.
  std::string_view messages{};
};

/// Scores a completion. NaN or infinity leaves it out of its group; an exception stops the run.
using RewardFunction = std::function<double(const Completion&)>;

}  // namespace troupe
