#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// What a source chooses to train on next. It sets one of `row`, `json` and `prompt`.
struct Pick {
  /// This picks a row of the run's data, from 0.
  std::int64_t row = -1;
  /// This is a row of the source's own, as a line of a data file would have it.
  std::string json;
  /// These are the tokens of a prompt.
  std::vector<std::int32_t> prompt;
  /// These samples are finished, and with them nothing is sampled. Of each, the tokens, log-probs, mask, branches, text
  /// and reward count, and the run's own reward is added to that. An empty mask trains every token, and under `sft` the
  /// log-probs may be empty.
  std::vector<Trajectory> samples;

  TROUPE_WIRE(row, json, prompt, samples)
};

/// What has come of a pick.
struct TaskResult {
  /// `row` is the pick's.
  std::int64_t index = 0, row = -1;
  /// There is one for each sample. It is NaN for a sample without a score.
  std::vector<double> rewards;
  /// This is empty if the group was trained on, and else the reason of dropped.jsonl.
  std::string dropped;

  TROUPE_WIRE(index, row, rewards, dropped)
};

/// Chooses a run's tasks. It is asked for those of a step when the staleness bound admits that step.
class Source {
 public:
  virtual ~Source() = default;

  /// `index` counts up from 0 over the whole run.
  virtual Pick next(std::int64_t index) = 0;
  /// It gets each result once its step has ended, before it is next asked for a pick.
  virtual void observe(const TaskResult& /*result*/) {}
  /// Returns all that later picks depend on, in any form. It is called after the picks of each step.
  virtual std::string save() const { return {}; }
  /// A new source gets this, after a restart or a resume.
  virtual void restore(std::string_view /*saved*/) {}
};

}  // namespace troupe
