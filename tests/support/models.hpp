#pragma once

#include <random>
#include <vector>

#include "support/files.hpp"
#include "support/tensors.hpp"
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/models/model_folder.hpp>
#include <troupe/models/random_weights.hpp>
#include <troupe/models/weights.hpp>

namespace troupe::test {

/// Returns the example's Llama of 12 tokens, where 11 is the end. It has no weights.
inline Model tiny_model() { return open_model(source_file("examples/tiny-model"), false); }

inline Weights seeded_weights(const ModelSpec& spec, Layout layout, std::int64_t seed = 0) {
  Weights weights(spec, {layout});
  weights.load(random_weights(spec, seed));
  return weights;
}

inline at::Tensor flat(const Weights& weights) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : weights.tensors()) {
    if (tensor.defined()) parts.push_back(tensor.flatten().cpu());
  }
  return at::cat(parts);
}

/// Returns a short run of that model, which is not yet completed.
inline RunConfig tiny_run(const fs::path& folder = "unused") {
  RunConfig config;
  config.model.path = source_file("examples/tiny-model");
  config.model.random_weights = true;
  config.model.device = "cpu";
  config.data.task = "largest_digit";
  config.rollout.max_new_tokens = 16;
  config.trainer.steps = 6;
  config.trainer.micro_batch_tokens = 4096;
  config.trainer.learning_rate = 1e-3;
  config.validation.max_prompts = 4;
  config.run.dir = folder;
  return config;
}

inline std::vector<std::int32_t> random_tokens(std::mt19937& random, std::size_t count) {
  std::vector<std::int32_t> tokens(count);
  for (auto& token : tokens) token = static_cast<std::int32_t>(random() % 12);
  return tokens;
}

inline Trajectory sample_of(std::vector<std::int32_t> tokens, double advantage = 0, std::int64_t version = 0) {
  const std::size_t count = tokens.size();
  return {.tokens = std::move(tokens),
          .logprobs = std::vector<float>(count, -2.5F),
          .versions = std::vector<std::int64_t>(count, version),
          .loss_mask = std::vector<std::uint8_t>(count, 1),
          .advantage = advantage};
}

}  // namespace troupe::test
