#pragma once

#include <troupe/models/decode_graphs.hpp>

namespace troupe {

/// The pages of every layer's keys and values. On the CPU, memory is taken up only as pages are first used.
class KvCache {
 public:
  /// `options` are those of the weights.
  KvCache(const ModelSpec& spec, std::int64_t pages, const at::TensorOptions& options);

  /// From now on decode steps with these copies of the weights run as graphs, where the device has them. See
  /// record_decode_graphs().
  void record_graphs(std::span<const Parameters* const> copies, std::int64_t max_rows);

  /// Adds the rows of `input` to the cache, and returns float32 logits [outputs, vocabulary] on the device.
  at::Tensor extend(const Parameters& parameters, const DecoderInput& input, const PagedBatch& batch,
                    const LayerHook& between_layers = {});

 private:
  std::vector<KvPages> layers_;
  std::unique_ptr<DecodeGraphs> graphs_;
};

}  // namespace troupe
