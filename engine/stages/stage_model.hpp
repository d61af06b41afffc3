#pragma once

#include <vector>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// The model that a stage holds.
class StageModel {
 public:
  virtual ~StageModel() = default;

  /// Returns each sample's log-probs at the task's temperature, with 0 for a token that is not trained. It needs a
  /// language model.
  virtual std::vector<std::vector<float>> logprobs(const Group& group) = 0;
  /// It needs a sequence classifier, which reads the prompt and the sample's text through its own template and
  /// tokenizer. Returns each sample's score, or NaN if that text is longer than the model's context.
  virtual std::vector<double> scores(const Group& group) = 0;
};

}  // namespace troupe
