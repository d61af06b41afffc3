#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <c10/core/Device.h>

#include <troupe/engine/sources/prompts.hpp>

/// These functions use a model by itself, outside a run. choose_device() has filled the config in, and `device` is
/// open.
namespace troupe {

class Weights;

std::unique_ptr<Weights> load_for_decoding(const Model& model, const RunConfig& config, c10::Device device);
/// On a GPU, gives the KV cache the memory that is free once the weights are loaded.
void size_for_device(const Model& model, RunConfig& config, c10::Device device, std::int64_t longest_prompt);

/// Samples config.algorithm.group_size completions of each row, as config.rollout says but at `temperature`, and gives
/// each group to `done` in the order of the rows. Throws InputError before any sampling.
void generate(const Model& model, const std::vector<Row>& rows, RunConfig config, c10::Device device,
              double temperature, const std::function<void(const Group&)>& done);

struct ScoredText {
  std::vector<std::int32_t> prompt_ids, completion_ids;
  std::vector<float> logprobs;
};

/// Scores each row's `answer`, as the text that follows its prompt, in the way that the trainer does.
void score_texts(const Model& model, const std::vector<Row>& rows, const RunConfig& config, c10::Device device,
                 double temperature, const std::function<void(const ScoredText&)>& done);

}  // namespace troupe
