#pragma once

#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/trajectory/source.hpp>

namespace troupe {

/// Turns a source's picks into prompts.
struct PickReader {
  /// Throws InputError for a pick that is not valid.
  Prompt read(const Pick& pick, std::int64_t index) const;

  Dataset data;
  /// Reads a row that is given as JSON. Its second argument names the row in errors.
  std::function<Prompt(std::string_view, const std::string&)> parse;
  /// These bound a prompt as the data's are bounded, and a prompt with any one of its samples.
  std::int64_t max_tokens = 0, context = 0;
  std::int64_t vocabulary = 0;
  /// Whether the run has no sampler, and so no use for log-probs.
  bool is_supervised_learning = false;
  bool has_agent = false;
};

/// Returns the task with its prompt, and with any finished samples, which count as drawn by the version that trains or
/// scores them.
Group group_of(Task task, Prompt prompt);

}  // namespace troupe
