#pragma once

#include <functional>
#include <vector>

#include <troupe/kernels/ops.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

/// The tokens of any number of sequences, end to end, without padding.
struct DecoderInput {
  std::vector<std::int64_t> tokens, positions;
  /// The rows whose hidden state is wanted. A row may be named more than once.
  std::vector<std::int64_t> outputs;
};

/// Attention for one layer, from rotated queries, keys and values. It alone knows which rows form a sequence.
using Attend = std::function<at::Tensor(std::size_t layer, const at::Tensor& qkv)>;

/// Called between layers, in the backward pass too: where a long pass adjusts its threads, reports, or gives up.
using LayerHook = std::function<void()>;

/// The one forward pass, of trainer and sampler alike. Returns the normed hidden states [outputs, width].
at::Tensor run_decoder(const Weights& weights, const DecoderInput& input, const Attend& attend,
                       const LayerHook& between_layers = {});

/// Scores `targets`, one per output row, in a packed batch of prompts with their completions. Given a `loss`, it also
/// adds that loss's gradient to the weights'.
TokenScores score_tokens(const Weights& weights, const DecoderInput& input, std::span<const PromptTree> trees,
                         const std::vector<std::int64_t>& targets, double temperature, const RowLoss& loss = {},
                         const LayerHook& between_layers = {});

/// The pages of every layer's keys and values. Memory is taken up only as pages are first used.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, std::int64_t pages, at::Device device = at::kCPU);

  /// Adds the rows of `input` to the cache, and returns the logits [outputs, vocabulary] on the CPU.
  at::Tensor extend(const Weights& weights, const DecoderInput& input, const PagedBatch& batch,
                    const LayerHook& between_layers = {});

 private:
  std::vector<KvPages> layers_;
};

}  // namespace troupe
