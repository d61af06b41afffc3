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

/// Called in the backward pass, once it has left all parameters of this stage and above.
using StageHook = std::function<void(std::size_t stage)>;

/// For each parameter, where the forward pass first uses it: 1 + its layer; 0 before the layers, or if it is unused;
/// and 1 more than the last layer's after them.
std::vector<std::size_t> parameter_stages(const ModelSpec& spec);

/// The one forward pass, of trainer and sampler alike. Returns the normed hidden states [outputs, width].
at::Tensor run_decoder(const Weights& weights, const DecoderInput& input, const Attend& attend,
                       const LayerHook& between_layers = {}, const StageHook& stage_done = {});

/// Scores `targets`, one per output row, in a packed batch of prompts with their completions. Given a `loss`, it also
/// adds that loss's gradient to the weights'.
TokenScores score_tokens(const Weights& weights, const DecoderInput& input, std::span<const PromptTree> trees,
                         const std::vector<std::int64_t>& targets, double temperature, const RowLoss& loss = {},
                         const LayerHook& between_layers = {}, const StageHook& stage_done = {});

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
