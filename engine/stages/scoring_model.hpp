#pragma once

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/stages/classifier_input.hpp>
#include <troupe/engine/stages/stage_model.hpp>
#include <troupe/models/pass.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

/// A stage's model on its device, whole and frozen, in the type that the trainer computes in. It scores one group at a
/// time, so that a score does not depend on which others were waiting.
class ScoringModel final : public StageModel {
 public:
  /// `model` and `config` must outlive it. Its weights are undefined until weights() is filled.
  ScoringModel(const Model& model, const RunConfig& config, std::chrono::year_month_day date,
               at::Device device = at::kCPU, LayerHook between_layers = {});

  Weights& weights() { return weights_; }

  std::vector<std::vector<float>> logprobs(const Group& group) override;
  std::vector<double> scores(const Group& group) override;

 private:
  const Model& model_;
  const RunConfig& config_;
  std::optional<ClassifierInput> input_;
  Weights weights_;
  PassOptions options_;
};

}  // namespace troupe
