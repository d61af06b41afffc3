#pragma once

#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

/// The learning rate of `step`, from 1, in a run whose last step is `last_step`.
double learning_rate(const RunConfig::Trainer& settings, std::int64_t step, std::int64_t last_step);

/// AdamW or SGD over weights that have gradients.
class Optimizer {
 public:
  /// A tensor of state for each parameter, and what precedes the weights' names in a checkpoint.
  struct Moment {
    std::string prefix;
    Weights values;
  };

  /// `updates` is how many it has made before; their moments are stored afterwards.
  Optimizer(const RunConfig::Trainer& settings, Weights& weights, std::int64_t updates);

  /// Updates the weights with `scale` times their gradients.
  void update(double rate, double scale);

  std::int64_t updates() const { return updates_; }
  std::vector<Moment>& moments() { return moments_; }

 private:
  const RunConfig::Trainer& settings_;
  Weights& weights_;
  std::vector<Moment> moments_;
  std::int64_t updates_;
};

/// The prefixes of the moments that this optimizer keeps.
std::vector<std::string> moment_prefixes(const RunConfig::Trainer& settings);

}  // namespace troupe
