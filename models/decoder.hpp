#pragma once

#include <troupe/models/pass.hpp>

namespace troupe {

/// Scores `targets`, one per output row, in a packed batch of prompts with their completions.
TokenScores score_tokens(const Parameters& parameters, const DecoderInput& input, std::span<const PromptTree> trees,
                         const std::vector<std::int64_t>& targets, double temperature, const PassOptions& options = {});

/// The pages of every layer's keys and values. Memory is taken up only as pages are first used.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, std::int64_t pages, at::Device device = at::kCPU);

  /// Adds the rows of `input` to the cache, and returns the logits [outputs, vocabulary] on the CPU.
  at::Tensor extend(const Parameters& parameters, const DecoderInput& input, const PagedBatch& batch,
                    const LayerHook& between_layers = {});

 private:
  std::vector<KvPages> layers_;
};

}  // namespace troupe
