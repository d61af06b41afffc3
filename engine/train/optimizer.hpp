#pragma once

#include <string>
#include <vector>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

/// Returns the learning rate of `step`, from 1, in a run whose last step is `last_step`. The schedule begins after the
/// step `start`.
double learning_rate(const RunConfig::Trainer& settings, std::int64_t step, std::int64_t last_step,
                     std::int64_t start = 0);

/// AdamW or SGD over one rank's share of the trained parameters. Offloaded moments pass through the device a piece at
/// a time.
class Optimizer {
 public:
  /// `updates` is how many it has made before; their moments are stored afterwards, under names that start with
  /// `prefix`.
  Optimizer(const ModelSpec& spec, const RunConfig& config, Share share, std::int64_t updates,
            at::Device device = at::kCPU, const std::string& prefix = "");

  /// Updates the weights with `scale` times their gradients.
  void update(Weights& weights, const GradientSums& gradients, double rate, double scale);

  std::int64_t updates() const { return updates_; }
  std::vector<Weights>& moments() { return moments_; }

 private:
  const RunConfig::Trainer& settings_;
  std::vector<Weights> moments_;
  std::int64_t updates_;
};

}  // namespace troupe
