#pragma once

#include <functional>
#include <span>
#include <vector>

namespace at {
class Tensor;
}

namespace troupe {

/// Takes the rewards of one group's scored samples, less any penalty for length, and gives each its advantage.
using AdvantageFunction = std::function<std::vector<double>(std::span<const double> rewards)>;

/// Some of a step's trained tokens. Each tensor is float32, on the trainer's device, with an entry per token.
struct TrainedTokens {
  /// These come from the weights that are being trained, and gradients flow through both.
  const at::Tensor &logprobs, &entropies;
  const at::Tensor &sampled_logprobs, &advantages;
};

/// Gives each token its loss, which must not depend on the other tokens: they come in tiles of any size. Several
/// trainers may call it at once, and more than once for a token.
using LossFunction = std::function<at::Tensor(const TrainedTokens&)>;

/// What a program puts in the place of an algorithm's parts. Either may be empty.
struct OwnParts {
  AdvantageFunction advantage;
  LossFunction loss;
};

}  // namespace troupe
